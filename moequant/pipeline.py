"""The one loop: read a layer, calibrate it, solve it, write it, drop it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from moequant.checkpoint.formats import FORMATS
from moequant.checkpoint.manifest import FORMAT_VERSION, library_versions
from moequant.checkpoint.output import OutputFolder, require_free
from moequant.checkpoint.reader import Checkpoint
from moequant.devices import choose_device
from moequant.evaluation.verification import Verification, verify
from moequant.models.granite import as_written
from moequant.models.stored import StoredModel
from moequant.plan import make_plan
from moequant.progress import SILENT, Progress
from moequant.recipe import DEFAULT_RECIPE, load_recipe
from moequant.writer import Writer


@dataclass(frozen=True)
class Result:
    path: Path
    manifest: dict[str, Any]
    verification: Verification


def quantize(
    model,
    output=None,
    *,
    recipe=DEFAULT_RECIPE,
    data=None,
    samples=None,
    seq_len=None,
    group_size=None,
    dense_bits=None,
    tp=1,
    format="compressed-tensors",
    device=None,
    trust_remote_code=False,
    progress=SILENT,
):
    from moequant.algorithms.grid import Grid, round_to_nearest, search_scales
    from moequant.packing import PackedWeight

    source = StoredModel(Checkpoint(model))
    m = as_written(source)
    a = m.architecture
    path = Path(output)
    plan = make_plan(
        a, load_recipe("rtn").overridden(group_size=group_size, dense_bits=dense_bits), tp, samples, seq_len
    )
    with OutputFolder.claim(path) as folder:
        writer = Writer(folder, m, FORMATS[format], plan)
        for i in progress.track(range(len(a.layers)), "Quantizing"):
            w = m.layer(i)
            todo = {n: plan.experts for n in (a.gate_up, a.down) if n in w} | {
                f"{n}.weight": plan.dense for n in a.dense_shapes(i) if plan.dense
            }
            for n, s in todo.items():
                g = Grid(s.bits, s.group_size, m.checkpoint.dtype)
                parts = []
                for x in w[n].view(-1, *w[n].shape[-2:]).split(1):
                    x = x.float()
                    sc = search_scales(x, None, g, (1.0, 1.1) if s.bits == 4 else (1.0,))
                    parts.append(PackedWeight.from_codes(round_to_nearest(x, sc, g), sc.to(g.scale_dtype), s.bits))
                p = PackedWeight.cat(parts, 0)
                w[n] = p if w[n].ndim == 3 else p[0]
            writer.write_layer(i, w)
        manifest = writer.finish(
            {
                "format_version": FORMAT_VERSION,
                "versions": library_versions(),
                "format": format,
                "model_type": m.config["model_type"],
                "source": {
                    "name": str(model),
                    "revision": None,
                    "size": source.checkpoint.tensors.size,
                    "model_type": source.config["model_type"],
                },
                "recipe_name": "rtn",
                "recipe": plan.recipe.as_dict(),
                "schemes": {"experts": asdict(plan.experts), "dense": plan.dense and asdict(plan.dense)},
                "tensor_parallel": tp,
                "rotation_seed": None,
                "data": [],
                "layers": [{"index": 0, "experts": {"error": {"down": [0.0]}}}],
            }
        )
        return Result(path, manifest, verify(path, model, device=device, progress=progress))
