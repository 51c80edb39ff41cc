"""What is wrong when a script strays from its way back to a checkpoint. Pure."""

from busrun.checkpoint.content import SavedPosition

NO_PASS = (
    "busrun: the run came back to a checkpoint without going through this epoch's batches, so a variable that the "
    "loop's body sets, and that is not saved, has no value yet. Give it a starting value. Nothing is lost: start the "
    "mended script again."
)


def left_during_abort(step: int) -> str:
    return (
        f"the script left its loop while an abort was taking it back to step {step}. "
        "Start it again to continue from there."
    )


def left_in_opening_code(heading_for: SavedPosition | None, loop: int) -> str | None:
    """For a loop over epochs that was left early."""
    if not (heading_for and heading_for["mid_epoch"] and heading_for["loop"] == loop):
        return None
    return (
        f"the script left its loop over epochs on the way back to step {heading_for['step']}, by a way out that it had "
        "not taken the first time. Nothing is lost. The code before the batches runs again, with the checkpoint's "
        "`step` and params and with the files and the clock of now. Move a test of those behind the batches."
    )


def came_another_way(loop: int) -> str:
    return (
        f"the script has come to its loop {loop + 1} in another turn of its own loops than the first time, so that "
        "would get another one's state. Nothing is lost. A restart runs the script from its top and passes over "
        "finished loops by itself. If the script does too, take that out and start it with BUSRUN_RESUME=always."
    )


def ended_before_its_loop(heading_for: SavedPosition | None, last_loop: int) -> str | None:
    if not (heading_for and 0 <= last_loop < heading_for["loop"]):
        return None
    return (
        f"the script ended after {last_loop + 1} of its loops, on the way back to step {heading_for['step']} in loop "
        f"{heading_for['loop'] + 1}. Nothing is lost. The code behind a loop runs again, with the files and the clock "
        "of now, and in a block with the checkpoint's weights. Let a test there go by a variable that the loop has set."
    )
