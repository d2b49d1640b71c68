"""What `Export.send` does. vLLM's environment has no ModelOpt to make an export with."""

from qexport.wire import checkpoint
from qexport.wire.bucket import bucket_layouts


def send(saved, sender, only_first=False):
    plan = checkpoint.read_plan(saved)
    tensors = checkpoint.read_tensors(saved, plan)
    sender.begin(plan, 7)
    runs = bucket_layouts(plan.tensors, 200_000)
    buffer = sender.allocate(max(layout.nbytes for layout in runs))
    for layout in runs:
        for view in layout.open(buffer):
            view.copy_(next(tensors)[1])
        sender.send(layout.bucket(buffer))
        if only_first:
            return sender.abort(KeyboardInterrupt())
    return sender.commit()
