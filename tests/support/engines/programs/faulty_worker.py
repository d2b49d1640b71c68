"""A worker extension through which a test slows its steps down or makes a message fail."""

import json
import time

import uneven_collectives

from qexport.errors import TransferError

uneven_collectives.install()


class Faults:
    def slow_down(self, seconds):
        """Each step from now on."""
        runner = self.model_runner
        vars(runner).pop("execute_model", None)
        step = runner.execute_model

        def slowly(*args, **kwargs):
            time.sleep(float(seconds))
            return step(*args, **kwargs)

        runner.execute_model = slowly

    def plant(self, fault):
        """JSON: the `op`, the `engine` and its `ranks`, how many to `skip`, and a `delay`.

        Without a delay, that message fails. It happens once.
        """
        fault, parallel = json.loads(fault), self.vllm_config.parallel_config
        if parallel.data_parallel_index != fault["engine"] or parallel.rank not in fault["ranks"]:
            return
        handler, name = self.weight_transfer_engine.handler, f"_on_{fault['op']}"
        handle = getattr(handler, name)

        def faulty(message):
            fault["skip"] -= 1
            if fault["skip"] < 0:
                delattr(handler, name)
                if not fault["delay"]:
                    raise TransferError(f"A planted fault in {fault['op']}.")
                time.sleep(fault["delay"])
            return handle(message)

        setattr(handler, name, faulty)
