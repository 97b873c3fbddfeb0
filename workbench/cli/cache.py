"""`workbench cache`"""

from typing import Annotated, Literal

from typer import Argument


def cache(action: Annotated[Literal["list", "clear"], Argument(help="list or clear")] = "list") -> None:
    """List or clear the activations and finished cells that the commands keep. WORKBENCH_CACHE moves them."""
    from workbench.storage.cache import KINDS, Cache, default_folder

    stored = Cache(default_folder())
    files = stored.files()
    for kind in KINDS:
        if own := [path for path in files if path.parent.name == kind]:
            megabytes = sum(files[path].st_size for path in own) / 1e6
            print(f"{kind:12} {len({path.stem for path in own}):6} entries {megabytes:10.1f} MB")
    if action == "clear":
        stored.clear()
    print(f"{'Removed' if action == 'clear' else 'Found'} {len(files)} files in {stored.folder}")
