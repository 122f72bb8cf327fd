# All of MMLU, and enough of GSM8K to show damage to reasoning, which MMLU hides.
mmlu: {num_fewshot: 0}
gsm8k: {num_fewshot: 5, limit: 300}
