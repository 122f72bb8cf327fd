# Every question, and MMLU both ways.
mmlu: {num_fewshot: 0}
mmlu_5shot: {task: mmlu, num_fewshot: 5}
gsm8k: {num_fewshot: 5}
