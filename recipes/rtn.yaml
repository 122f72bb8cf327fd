format: 1
description: Rounding with a scale search. Needs no data.
group_size: auto
dense_bits: 16
scales: search
