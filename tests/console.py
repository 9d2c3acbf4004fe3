"""How the commands of the docs' console examples are run, and the status that each must end with."""

# A program that fails in a pipeline counts. `head` reads on, so that none dies of SIGPIPE.
PRELUDE = 'set -o pipefail; head() { command head "$@" && cat > /dev/null; }\n'

# The examples that show a failure, by how they begin. Every other command must succeed.
FAILING = {
    "intentcage run -- sh -c 'echo hi > notes.txt'": 2,
    "cd .. && sed -i 2d log.jsonl && intentcage log verify log.jsonl": 1,
    "intentcage run --rules ../rules.toml -i 'edit paths=model.bin' -- rm model.bin": 1,
    "intentcage run --infer --reasoning '<intent>read-secret paths=.env</intent>' -- cat .env 2>&1 | head -2": 1,
    "intentcage run --log ../log.jsonl -i 'edit paths=a' --why 'take notes' -- sh -c ': > a; true > b' 2>/dev/null": 2,
    "intentcage run --log ../log.jsonl -i 'edit paths=a,docs/**' -- sh -c ': > a; true > b; true > b' 2>/dev/null": 2,
    "intentcage run --rules tight.toml -- sh -c 'while :; do :; done'": 137,
    "intentcage run -- curl -s https://example.com/": 6,
    "intentcage run --workspace app --infer -- cat ../lib/mylib.py\ncat:": 1,
    "intentcage run --workspace app --add-dir lib -- cat ../lib/.env": 1,
    "intentcage run -i 'edit paths=src ttl=2h' -- true": 125,
    "intentcage run --rules ../next.toml -- cat data/sample.csv data/customers.csv 2>/dev/null": 1,
    "intentcage rules check r.toml\nr.toml:4: error": 1,
    "intentcage rules explain read .env": 1,
    "intentcage rules replay ../log.jsonl --rules ../new.toml | head -4": 1,
    "intentcage run -i 'edit paths=notes.txt ttl=2s' -- sh -c 'exec 3> notes.txt; echo early >&3; sleep 4 3>&-; echo late >&3'": 1,
    "intentcage run -i 'edit paths=**' -- cat .env": 1,
    "intentcage run --rules ../rules.toml -i 'edit paths=**' -- rm sales.csv": 1,
}


def status_of(command, shown):
    return next((status for start, status in FAILING.items() if f"{command}\n{shown}".startswith(start)), 0)
