"""`elasticrl adapt`, which a plug-in provides."""

from elasticrl import registry

_command = registry.load("commands", "adapt")
__doc__, add_arguments, run = _command.__doc__, _command.add_arguments, _command.run
