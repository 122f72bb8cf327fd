format: 1
description: One pass, each expert solved on its own routed tokens. The fast one.
group_size: auto
dense_bits: 16
scales: search
stages:
  gptq:
    act_order: true
    damping: 0.05
    shrinkage: 4
    weigh_tokens: true
