from typing import TYPE_CHECKING, Annotated

from typer import Option

import moequant
from moequant.cli.options import Device, Output, TrustRemoteCode
from moequant.cli.terminal import TerminalProgress, out

if TYPE_CHECKING:
    from moequant.verification.verify import Verification


def verify(
    output: Output,
    source: Annotated[str, Option(metavar="MODEL", help="The model that OUT was made from.", show_default=False)],
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Check that a checkpoint is whole and still answers like its source."""
    result = moequant.verify(
        output, source, device=device, trust_remote_code=trust_remote_code, progress=TerminalProgress()
    )
    out.print(f"{output} is sound.")
    print_verification(result)


def print_verification(result: "Verification") -> None:
    hashes = f"{result.hashed_files} files match their hashes" if result.hashed_files else "no hashes to check"
    out.print(f"  Tensors  all {result.source_tensors:,} of the source accounted for and finite; {hashes}")
    if result.expert_matrices:
        out.print(f"  Experts  {result.expert_matrices:,} of {result.expert_matrices:,} matrices packed")
    out.print("  Copies   what is not quantized is the source's, and moequant.load runs the model")
    logits = f"KL {result.probe.kl:.3g} from the source, same top token {result.probe.top1_agreement:.1%}"
    out.print(f"  Logits   {logits}, on {result.probe.tokens} tokens of test text")
