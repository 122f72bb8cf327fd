# The runs of scripts/accuracy.py. Ours use --dense-bits 4 and the protocol's calibration tokens unless they say otherwise.
llm-compressor: {peer: llm-compressor}
llm-compressor-routed: {peer: llm-compressor-routed}
llm-compressor-strongest: {peer: llm-compressor-strongest}
llm-compressor-rtn: {peer: llm-compressor-rtn}
auto-round: {peer: auto-round}
auto-round-light: {peer: auto-round-light}
auto-round-rtn: {peer: auto-round-rtn}

rtn: {recipe: rtn}
per-expert-gptq: {recipe: per-expert-gptq}
per-expert-awq: {recipe: per-expert-awq}
max-quality: {recipe: max-quality}

# One change each.
textbook-gptq:
  recipe: per-expert-gptq
  changes: {scales: absmax, stages: {gptq: {act_order: false, damping: 0.01, shrinkage: 0, weigh_tokens: false}}}
textbook-awq:
  recipe: rtn
  changes:
    scales: absmax
    stages: {awq: {activation_exponent: 0.95, activation_steps: 19, weight_exponent: 0, sort_neurons: false}}
without-gradients: {recipe: per-expert-awq, changes: {stages: {gradients: null}}}
one-scale-for-all-experts: {recipe: per-expert-awq, changes: {stages: {gradients: null, awq: {per_expert: false}}}}
group-32: {recipe: per-expert-gptq, changes: {group_size: 32}}
dense-8: {recipe: per-expert-gptq, changes: {dense_bits: 8}}
dense-16: {recipe: per-expert-gptq, changes: {dense_bits: 16}}
bundled-data: {recipe: per-expert-gptq, data: [bundled]}
default-flags: {recipe: per-expert-awq, data: [bundled], changes: {dense_bits: 16}}
quantized-routers: {of: per-expert-gptq, router_bits: 4}  # `of` scores another run's output, which must come first
awq-refit-writers: {recipe: per-expert-awq, changes: {stages: {gptq: {refit_writers: true}}}}
max-quality-without-refits:
  recipe: max-quality
  changes: {stages: {refit: null, gptq: {refit_writers: false, damping: 0.05, shrinkage: 4}}}

# Only the first three layers are quantized.
auto-round-3-layers: {peer: auto-round, layers: 3}
auto-round-light-3-layers: {of: auto-round-light, layers: 3}
per-expert-awq-3-layers: {of: per-expert-awq, layers: 3}

# A quarter of the experts pruned.
pruned: {recipe: per-expert-gptq, flags: [--prune, "0.25"]}
plain-reap: {recipe: per-expert-gptq, changes: {stages: {prune: {score: reap, refit: false}}}}
pruned-bundled: {recipe: per-expert-gptq, data: [bundled], flags: [--prune, "0.25"]}
plain-reap-bundled: {recipe: per-expert-gptq, data: [bundled], changes: {stages: {prune: {score: reap, refit: false}}}}

# A size budget. The recipe's dense bits go back to their default, which leaves them to the budget.
size-700: {recipe: per-expert-awq, changes: {dense_bits: 16}, flags: [--target-size, 700MB, --prune, "0.125"]}
size-772: {recipe: per-expert-awq, changes: {dense_bits: 16}, flags: [--target-size, 772MB]}
size-872:
  recipe: per-expert-awq
  changes: {dense_bits: 16, stages: {gptq: {refit_writers: true}}}
  flags: [--target-size, 872MB]
size-1100: {recipe: per-expert-awq, changes: {dense_bits: 16}, flags: [--target-size, 1100MB]}
