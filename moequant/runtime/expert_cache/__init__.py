"""Running a model whose experts do not all fit on its device."""
