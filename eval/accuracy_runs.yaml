# The runs of scripts/accuracy.py. Ours use --dense-bits 4 and the protocol's calibration tokens unless they say otherwise.
llm-compressor: {peer: llm-compressor}
llm-compressor-routed: {peer: llm-compressor-routed}
auto-round: {peer: auto-round}
auto-round-light: {peer: auto-round-light}
auto-round-rtn: {peer: auto-round-rtn}

rtn: {recipe: rtn}
per-expert-gptq: {recipe: per-expert-gptq}
per-expert-awq: {recipe: per-expert-awq}
max-quality: {recipe: max-quality}
