"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from moequant.system.launch import current_launch


def model_argument(metavar: str, help: str) -> Any:
    """A mistyped name shows before torch loads. Among several ranks it must wait, or the others would wait for it."""

    def check(name: str) -> str:
        from moequant.checkpoint.hub import fetch_config

        if current_launch().count == 1:
            fetch_config(name)
        return name

    return Argument(metavar=metavar, help=help, show_default=False, callback=check)


Model = Annotated[str, model_argument("MODEL", "A Hub name or a folder.")]
Output = Annotated[str, model_argument("OUT", "A quantized checkpoint.")]
Data = Annotated[
    list[str] | None,
    Option("--data", metavar="SRC", help="A text or JSON Lines file, a Hub data set, or `self`. May be repeated."),
]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda or cuda:N. Default: the GPU if there is one.")]
ExpertCacheSize = Annotated[
    str | None,
    Option("--expert-cache", metavar="SIZE", help="Keep only this much of the experts on the device, such as 8GB."),
]
SeqLen = Annotated[int | None, Option(metavar="L", help="Tokens in each sample. Default: 512.")]
VllmArgs = Annotated[str | None, Option(metavar="K=V,...", help="Such as tensor_parallel_size=4.")]
JsonFile = Annotated[Path | None, Option("--json", metavar="FILE", help="Also write the results as JSON.")]
HtmlFile = Annotated[Path | None, Option("--html", metavar="FILE", help="Also write a self-contained page.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Let the model's repository run its own tokenizer code.")
]
