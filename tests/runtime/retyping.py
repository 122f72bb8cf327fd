import shutil

from tests.tiny import edit_config


def retyped(checkpoint, folder, dtype):
    """A copy that is run in another dtype."""
    shutil.copytree(checkpoint, folder)
    edit_config(folder, lambda config: config.update(torch_dtype=dtype, dtype=dtype))
    return folder
