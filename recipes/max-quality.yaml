format: 1
description: All that pays. Rotates the residual stream, so LoRA adapters and draft heads stop fitting.
group_size: auto
dense_bits: 16
scales: search
stages:
  rotate:
    values: true
    residual: true
    by_gain: true
  gradients:
    tokens_per_channel: 32
    damping: 0.03
  refit:
    shrinkage: 200
  awq:
    activation_exponent: 0.25
    activation_steps: 2
    weight_exponent: 1
    weight_steps: 2
    per_expert: true
    sort_neurons: true
  gptq:
    act_order: true
    damping: 0.3
    shrinkage: 2
    weigh_tokens: true
    refit_writers: true
