format: 1
description: Activation-aware scales for each expert, then error-compensated rounding.
group_size: auto
dense_bits: 16
scales: search
stages:
  rotate:
    values: true
    residual: false
  gradients:
    tokens_per_channel: 8
    damping: 0.03
  awq:
    activation_exponent: 0.25
    activation_steps: 2
    weight_exponent: 1
    weight_steps: 2
    per_expert: true
    sort_neurons: true
  gptq:
    act_order: true
    damping: 0.05
    shrinkage: 4
    weigh_tokens: true
