"""Import every module of the package and of the GPU check, from the checkout, with the running interpreter."""

import importlib
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

files = [*ROOT.glob("moequant/**/*.py"), *ROOT.glob("scripts/gpu_*.py"), *ROOT.glob("scripts/gpu_checks/**/*.py")]
files.remove(ROOT / "moequant/__main__.py")  # importing it runs the command
for file in sorted(files):
    importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"))
print(f"{len(files)} modules import on Python {sys.version.split()[0]}")
