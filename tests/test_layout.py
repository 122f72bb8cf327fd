"""Imports point one way."""

import ast
from pathlib import Path

import moequant

# A module may import from its own package and from the levels after its own.
LEVELS = [
    {"__main__", "__init__"},
    {"cli"},
    {"pipeline", "report"},
    {"fitting"},
    {"resources"},
    {"evaluation", "inspection", "job", "writer"},
    {"budget"},
    {"solver", "runtime", "footprint"},
    {"plan"},
    {"calibration"},
    {"models"},
    {"checkpoint"},
    {"kernels"},
    {"algorithms"},
    {"ranks"},
    {"packing", "recipe", "devices", "overlap", "progress", "sizes", "json_lines"},
    {"launch", "options", "numerics"},
    {"errors"},
]


def test_imports_point_one_way():
    level = {name: number for number, names in enumerate(LEVELS) for name in names}
    root, upward = Path(moequant.__file__).parent, []
    for path in root.rglob("*.py"):
        importer = path.relative_to(root).with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("moequant."):
                imported = node.module.split(".")[1]
                if imported != importer and level[imported] <= level[importer]:
                    upward.append(f"{path.relative_to(root)} imports {node.module}")
    assert not upward
