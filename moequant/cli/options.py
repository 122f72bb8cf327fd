"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(metavar="MODEL", help="A Hub name or a folder.", show_default=False)]
Output = Annotated[str, Argument(metavar="OUT", help="A quantized checkpoint.", show_default=False)]
Data = Annotated[
    list[str] | None,
    Option("--data", metavar="SRC", help="A text or JSON Lines file, a Hub data set, or `self`. May be repeated."),
]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda or cuda:N. Default: the GPU if there is one.")]
ExpertCacheSize = Annotated[
    str | None,
    Option("--expert-cache", metavar="SIZE", help="Keep only this much of the experts on the device, such as 8GB."),
]
JsonFile = Annotated[Path | None, Option("--json", metavar="FILE", help="Also write the results as JSON.")]
HtmlFile = Annotated[Path | None, Option("--html", metavar="FILE", help="Also write a self-contained page.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Let the model's repository run its own tokenizer code.")
]
