from typing import Annotated

from typer import Argument, Option

from moequant.cli.options import Device, ExpertCacheSize, Output, TrustRemoteCode
from moequant.cli.terminal import TerminalProgress


def generate(
    output: Output,
    prompt: Annotated[str, Argument(metavar="PROMPT", show_default=False)],
    max_new_tokens: Annotated[int, Option(metavar="N", min=1, help="The longest reply.")] = 256,
    expert_cache: ExpertCacheSize = None,
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Answer a prompt greedily, through the model's chat template if it has one."""
    from moequant.runtime.replies import reply

    reply(
        output,
        prompt,
        lambda text: print(text, end="", flush=True),  # not through rich, which would turn tabs into spaces
        max_new_tokens=max_new_tokens,
        device=device,
        expert_cache=expert_cache,
        trust_remote_code=trust_remote_code,
        progress=TerminalProgress(),
    )
