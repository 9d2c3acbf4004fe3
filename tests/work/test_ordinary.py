"""Programs of the kinds that break in sandboxes print what they print for an unprivileged user with none."""

import os
import pwd
import subprocess

import pytest

from tests.support import as_nobody, give_to_nobody, host, major, ok, sh


def python(source):
    return f"/usr/bin/python3 - <<'END'\nimport ctypes, os, signal, socket, subprocess, sys, tempfile, threading, time\n{source}\nEND"


SCRIPTS = {
    "redirections among exiting children": "for n in $(seq 150); do : & echo $n | tr 1 2 | cat > n$n; echo >> all; done; wait; cat n* all | cksum",
    "streams by name": "{ echo one > /dev/stdout; echo two > /dev/stderr; echo three | cat /dev/stdin; } 2>&1 | cat",
    "process substitution": "bash -c 'diff <(seq 3) <(seq 4); cat <<< here; exec 5> >(cat); echo five >&5; exec 5>&-; wait $!'",
    "both ends of a fifo": "mkfifo p; cat p & echo through > p; wait; (sleep 0.05; cat p) & echo again > p; wait",
    "a lock on a file that is only read": "flock lock -c 'flock -n lock true || echo held'",
    "a program that was just written": "for n in $(seq 100); do cat /bin/echo > e$n; chmod +x e$n; ./e$n $n; done | tail -n 1",
    "a script with no first line": "echo 'echo ran' > s; chmod +x s; ./s",
    "an orphan is reaped": "p=$( (sleep 0.05 >&- & echo $!) ); while kill -0 $p 2>&- && ! grep -q '^State:.Z' /proc/$p/status; do sleep 0.02; done; echo gone",
    "a default acl": "mkdir d; /usr/bin/python3 -c \"import os; os.setxattr('d', 'system.posix_acl_default', bytes.fromhex('02000000' + '01000700ffffffff04000700ffffffff20000700ffffffff'))\"; umask 77; touch d/f g; stat -c %a d/f g",
    "copies keep their metadata": "echo x > a; chmod 640 a; touch -d 2001-01-01 a; ln -s a l; mkdir d; cp -a a l d; stat -c '%a %Y %F' d/a; readlink d/l",
    "devices": "head -c 3 /dev/zero | od -An; head -c 9 /dev/urandom | wc -c; touch /dev/null; echo x 2>&- > /dev/full || echo full",
    "proc from a thread": python("""
def look(): print(os.readlink('/proc/thread-self').endswith(str(threading.get_native_id())), open('/proc/self/comm').read())
open('/proc/self/comm', 'w').write('renamed'); t = threading.Thread(target=look); t.start(); t.join()
print(open('/proc/self/status').read().split('Uid:')[1].split()[0] == str(os.getuid()), '/proc' in open('/proc/mounts').read())
print('lo:' in open('/proc/net/dev').read(), open('/proc/sys/net/ipv4/conf/lo/forwarding').read() != '')"""),
    "a program that is not dumpable": python("""
ctypes.CDLL(None).prctl(4, 0); os.mkdir('d'); fd = os.open('d', os.O_RDONLY); os.chdir('d')
os.write(os.open('f', os.O_CREAT | os.O_WRONLY, dir_fd=fd), b'text'); print(open(f'/proc/self/fd/{os.open("f", 0)}').read())"""),
    "a path that ends before an unmapped page": python("""
import mmap; libc = ctypes.CDLL(None, use_errno=True); m = mmap.mmap(-1, 8192); m[4092:4096] = b'new\\0'
start = ctypes.addressof(ctypes.c_char.from_buffer(m)); libc.mprotect(ctypes.c_void_p(start + 4096), 4096, 0)
print(libc.mkdir(ctypes.c_void_p(start + 4092), 0o777), libc.mkdir(ctypes.c_void_p(start + 4096), 0), ctypes.get_errno(), os.listdir())"""),
    "a full table of descriptors": python("""
import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (8, 8))
try: [os.open('/etc/passwd', 0) for _ in range(9)]
except OSError as problem: print(problem.errno)"""),
    "a signal interrupts the open of a fifo": python("""
os.mkfifo('p'); signal.signal(signal.SIGALRM, lambda *_: sys.exit(print('woken'))); signal.setitimer(0, 0.1); open('p')"""),
    "unix sockets keep their names": python("""
os.mkdir('d'); folder = tempfile.TemporaryDirectory()
for name in ('s', 'd/s', './d/t', os.path.abspath('d/u'), folder.name + '/s', f'\\0own{os.getpid()}'):
    server, client = socket.socket(1), socket.socket(1); server.bind(name); server.listen(); client.connect(name)
    print(os.fsdecode(server.getsockname()) == name, server.accept()[0].send(b'x'), client.recv(1))"""),
    "a server on localhost": python("""
import asyncio
async def main():
    server = await asyncio.start_server(lambda r, w: (w.write(b'served'), w.close()), '127.0.0.1', 0)
    port = server.sockets[0].getsockname()[1]
    print(await (await asyncio.open_connection('localhost', port))[0].read())
    print(await asyncio.to_thread(lambda: socket.create_connection(('localhost', port)).recv(9)))
asyncio.run(main())"""),
    "pools of processes": "cat > m.py <<'END'\nimport multiprocessing as m\nif __name__ == '__main__':\n for way in ('fork', 'spawn', 'forkserver'):\n  with m.get_context(way).Pool(2) as p: print(p.map(abs, [-1, -2]))\n with m.Manager() as manager: print(manager.list([1]))\nEND\n/usr/bin/python3 m.py",
    "a terminal opened after setsid": python("""
outer, inner = os.openpty(); name = os.ttyname(inner)
if os.fork() == 0:
    os.setsid(); os.open(name, os.O_RDWR); os.open('/dev/tty', os.O_RDONLY); os.write(os.open('/dev/tty', os.O_WRONLY), b'mine'); os._exit(0)
print(os.wait()[1], os.read(outer, 9))"""),
    "nameless files": python("""
f = os.open('.', os.O_TMPFILE | os.O_RDWR); os.write(f, b'text'); os.fchmod(f, 0o640)
os.link(f'/proc/self/fd/{f}', 'named', src_dir_fd=f, follow_symlinks=True); print(open('named').read(), oct(os.stat('named').st_mode))
m = os.memfd_create('m'); os.write(m, open('/bin/echo', 'rb').read()); print(len(open(f'/proc/self/fd/{m}', 'rb').read(4)), flush=True)
os.execve(m, ['echo', 'ran'], {})"""),
    "a debugger": "strace -qq -e trace=exit_group true 2>&1 | cut -c1-13",
}


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.root
def test_a_program_cannot_tell_the_sandbox_from_the_bare_kernel(cage, top, ws, name):
    (top / "bare").mkdir()
    give_to_nobody(top)
    options = {"cwd": top / "bare", "stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "check": True}
    expected = subprocess.run(sh(SCRIPTS[name]), **options, **as_nobody()).stdout
    assert expected
    with cage.sandbox(ws) as box:
        result = box.run(sh(SCRIPTS[name]), intents=["edit paths=**"], timeout=120)
    assert (ok(result), major(result)) == (expected, [])


def test_home_holds_caches_and_settings_with_no_lease(box):
    script = "mkdir -p ~/.cache/x && git config --global a.b c && git config a.b && getent passwd $(id -u) | cut -d: -f6 && whoami"
    assert ok(box.run(sh(script))) == f"c\n{os.path.expanduser('~')}\n{pwd.getpwuid(os.getuid()).pw_name}\n"


def test_a_helper_of_one_command_serves_the_next(box, ws):
    host(ws, "mkdir run")
    ok(box.run(sh("tmux -S /tmp/tmux new -d 'echo shown; sleep 60'")))
    assert "shown" in ok(
        box.run(sh("until tmux -S /tmp/tmux capture-pane -p | grep shown; do sleep 0.05; done"), timeout=30)
    )
