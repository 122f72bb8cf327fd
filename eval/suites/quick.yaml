# Catches a broken checkpoint. Too few questions to rank two sound ones.
mmlu: {num_fewshot: 0, limit: 5}
gsm8k: {num_fewshot: 5, limit: 16}
