"""Makefiles are read, and what is inferred from them is enough for the real make."""

import pytest

from intentcage.adapters.infer import infer
from tests.support import major

FILES = {
    "Makefile": """\
include conf.mk .env
OUT ?= bin
SOURCES := $(wildcard src/*.c)
OBJECTS = $(SOURCES:src/%.c=parts/%.obj)
ifeq ($(MODE),quick)
NOTE = quick.txt
else
NOTE = slow.txt # the default
endif
define stamp
echo > $(1).stamp
endef
.PHONY: all clean sub

all: $(OUT)/$(NAME)
$(OUT)/$(NAME): $(OBJECTS) | $(OUT)
\t$(CC) $^ \\
\t  -o $@
$(OUT):
\tmkdir $@
parts/%.obj: src/%.c
\t@mkdir -p $(@D) && $(CC) -c $< -o $@
note: ; echo > $(NOTE)
stamps:
\t$(foreach n,a b,$(call stamp,$(n));)
src:
\t@echo not a file
clean:
\t-$(RM) $(addsuffix .txt,old) $(TOKEN)
loop:
\tfor n in 1 2; do touch n$$n; done
dated:
\ttouch log-$(shell date +%Y)
sub:
\t$(MAKE) -C sub
""",
    "conf.mk": "NAME = calc\n",
    ".env": "TOKEN = hunter2\n",
    "src/main.c": "int main(void) { return 0; }\n",
    "hello.c": "int main(void) { return 0; }\n",
    "sub/Makefile": "made.txt:\n\tpython3 -c 'import os; os.mknod(\"made.txt\")'\n",
    "old.txt": "",
}
TARGETS = {
    "make -j 2": "parts bin",
    "make OUT=. all": "parts calc",
    "make note": "slow.txt",
    "MODE=quick make note": "quick.txt",
    "make stamps loop": "a.stamp b.stamp n1 n2",
    "make clean src": "old.txt",
    "make dated": "log-*",
    "make sub": "sub/made.txt",
    "make hello": "hello",
}


@pytest.mark.parametrize(("command", "paths"), TARGETS.items())
def test_a_target_gets_what_its_recipes_and_prerequisites_write(needs, put, command, paths):
    put(FILES)
    assert needs(command) == {"BUILD", *paths.split()}


def test_make_works_with_what_was_inferred(rules, ws, put, box):
    put(FILES | {"Makefile": FILES["Makefile"].replace(" .env", "")})
    command = "make -s all note stamps loop dated sub hello clean && bin/calc"
    result = box.run(["sh", "-c", command], intents=infer(command, rules=rules, workspace=str(ws)))
    assert (result.exit_code, major(result)) == (0, [])


def test_a_dry_run_gets_nothing(needs, put):
    put(FILES)
    assert needs("make -n") == set()


@pytest.mark.parametrize(
    "rest",
    [
        "A = $(A)\nall: all\n\t@echo $(A)",
        "all:\n\t$(MAKE) all",
        "include Makefile\nall:",
        "%: %.x\n\ttrue\nall:",
        "A := a\n" + "A := $(A)$(A)\n" * 99 + "all:\n\techo $(A)",
        "A = $(A)$(A)$(A)\nall:\n\techo $(A)",
        "endif\nelse\nifeq (\nall: $(\n\t$",
    ],
)
def test_a_makefile_that_never_ends_is_read_as_far_as_the_limits(needs, put, rest):
    put({"Makefile": f"first:\n\ttouch made\n{rest}\n"})
    assert needs("make first all") == {"BUILD", "made"}
