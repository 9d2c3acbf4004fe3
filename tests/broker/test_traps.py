import pickle
import subprocess
import sys

from intentcage.broker import traps
from intentcage.broker.handlers.dispatch import HANDLERS
from intentcage.policy.rules import Group


def test_each_trapped_call_has_one_row_and_one_handler():
    for reads in (False, True):
        for without in (frozenset(), frozenset(Group)):
            assert sorted(trap.name for trap in traps.table(reads, without, users=True)) == sorted(HANDLERS)


def test_the_table_is_plain_data():
    table = traps.table(True, frozenset(Group))
    assert pickle.loads(pickle.dumps(table)) == table


def test_a_filter_is_compiled_without_loading_a_handler():
    program = (
        "import sys; from intentcage.broker import filters; filters.command_filter(True, frozenset(), False)\n"
        "print(*sorted(name for name in sys.modules if name.startswith('intentcage.broker.')))"
    )
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert loaded.split() == [f"intentcage.broker.{name}" for name in ("allowed", "filters", "traps")]
