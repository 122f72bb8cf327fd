from moequant.checkpoint.reader import Checkpoint
from tests.engines.sources import make_source


def test_the_tokenizer_of_a_model_type_that_transformers_does_not_know_loads(source, tmp_path):
    kimi, known = (Checkpoint(folder).tokenizer() for folder in (make_source(tmp_path, "kimi_k2"), source()))
    assert kimi("Tides")["input_ids"] == known("Tides")["input_ids"] != []
