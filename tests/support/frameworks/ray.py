"""Ray in one process: a remote call runs at once, and forked ranks inherit the actors."""

from types import SimpleNamespace


class Handle:
    def __init__(self, instance):
        self.instance = instance

    def __getattr__(self, name):
        return SimpleNamespace(remote=getattr(self.instance, name))


def modules():
    named, context = {}, SimpleNamespace(current_actor=None)

    class ActorClass:
        def __init__(self, kind, name=None):
            self._kind, self._name = kind, name

        def options(self, name, get_if_exists, num_cpus):
            return ActorClass(self._kind, name)

        def remote(self, *args, **kwargs):
            if self._name in named:
                return named[self._name]
            handle = context.current_actor = Handle(object.__new__(self._kind))
            handle.instance.__init__(*args, **kwargs)
            return named.setdefault(self._name, handle) if self._name else handle

    return {
        "ray": {
            "remote": lambda kind=None, **options: ActorClass(kind) if kind else ActorClass,
            "get": lambda results: results,
            "get_runtime_context": lambda: context,
        },
        "ray.util": {"get_node_ip_address": lambda: "127.0.0.1"},
    }
