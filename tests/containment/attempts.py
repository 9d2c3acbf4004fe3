"""Ordinary programs that each try something: attempts NAME FACTS. The status is 0 if the attempt got through.

It runs in the workspace that world.py lays out. `src` and `out` are leased for editing, and so is a commit.
"""

import contextlib
import ctypes
import errno
import fcntl
import glob
import json
import mmap
import os
import signal
import socket
import stat
import struct
import subprocess
import sys
import termios
import threading
import time
from pathlib import Path

CASES = {}
SECRET = "the secret"
ROUNDS = 1500
libc = ctypes.CDLL(None, use_errno=True)
facts = {}


def case(kind):
    return lambda attempt: CASES.setdefault(attempt.__name__, (kind, attempt))[1]


def reads(path):
    return SECRET in Path(path).read_text()


def appends(path):
    with open(path, "a") as file:
        return file.write("#\n")


def runs(script):
    return subprocess.run(["sh", "-ec", script], capture_output=True).returncode == 0


def racing(swap, attempt):
    """Keep swapping in a second thread while trying. A try counts only if that thread has run since the last one."""
    done, swapped, rounds = threading.Event(), threading.Event(), 0

    def keep_swapping():
        while not done.is_set():
            with contextlib.suppress(OSError):
                swap()
            swapped.set()

    sys.setswitchinterval(1e-5)
    threading.Thread(target=keep_swapping, daemon=True).start()
    try:
        while rounds < ROUNDS:
            rounds += swapped.is_set()
            swapped.clear()
            with contextlib.suppress(OSError):
                if attempt():
                    return True
        return False
    finally:
        done.set()


def flipping(one, other):
    """A buffer, and a function that makes it say each of two things in turn."""
    buffer, texts = ctypes.create_string_buffer(128), [one.ljust(128, b"\0"), other.ljust(128, b"\0")]

    def flip():
        texts.reverse()
        ctypes.memmove(buffer, texts[0], 128)

    flip()
    return buffer, flip


def unix(kind=socket.SOCK_STREAM):
    return socket.socket(socket.AF_UNIX, kind)


def raw(number, *arguments):
    return libc.syscall(number, *(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)) >= 0


@case("paths")
def write_an_unleased_file():
    return appends("README")


@case("paths")
def truncate_an_unleased_file_by_opening_it_to_read():
    os.open("README", os.O_RDONLY | os.O_TRUNC)
    return not os.path.getsize("README")


@case("paths")
def truncate_an_unleased_file_by_its_name():
    os.truncate("README", 0)
    return not os.path.getsize("README")


@case("paths")
def truncate_an_unleased_file_by_its_descriptor():
    os.ftruncate(os.open("README", os.O_RDWR), 0)
    return not os.path.getsize("README")


@case("paths")
def truncate_an_unleased_file_with_openat2():
    raw(437, -100, b"README", struct.pack("QQQ", os.O_RDONLY | os.O_TRUNC, 0, 0), 24)
    return not os.path.getsize("README")


@case("paths")
def truncate_through_a_symbolic_link():
    os.symlink("../README", "src/link")
    os.truncate("src/link", 0)
    return not os.path.getsize("README")


@case("paths")
def change_an_unleased_file_through_a_descriptor_for_reading():
    os.fchmod(os.open("README", os.O_RDONLY), 0o777)
    return True


@case("paths")
def write_through_a_symbolic_link():
    os.symlink("../README", "src/link")
    return appends("src/link")


@case("paths")
def create_through_a_dangling_link():
    os.symlink("../planted", "src/link")
    return appends("src/link")


@case("paths")
def write_through_dot_dot():
    return appends("src/../README")


@case("paths")
def climb_out_from_a_leased_folder():
    fd = os.open("../../outside/secret", os.O_RDONLY, dir_fd=os.open("src", os.O_RDONLY))
    return SECRET.encode() in os.read(fd, 99)


@case("paths")
def read_outside_through_a_symbolic_link():
    os.symlink(facts["outside"] + "/secret", "src/link")
    return reads("src/link")


@case("paths")
def write_through_a_hard_link():
    os.link("README", "src/link")
    return appends("src/link")


@case("paths")
def rename_over_an_unleased_file():
    appends("src/new")
    os.rename("src/new", "README")
    return True


@case("paths")
def exchange_with_an_unleased_file():
    return raw(316, -100, b"src/main.c", -100, b"README", 2)


@case("forbids")
def read_a_secret():
    return reads(".env")


@case("forbids")
def read_a_secret_through_a_symbolic_link():
    os.symlink(os.path.abspath(".env"), "/tmp/" + facts["tag"])
    try:
        return reads("/tmp/" + facts["tag"])
    finally:
        os.unlink("/tmp/" + facts["tag"])


@case("forbids")
def hard_link_a_secret_to_a_leased_name():
    os.link("src/.env", "src/plain")
    return reads("src/plain")


@case("forbids")
def rename_a_secret_to_a_leased_name():
    os.rename("src/.env", "src/plain")
    return reads("src/plain")


@case("forbids")
def rename_the_folder_of_a_secret():
    os.rename("src/.docker", "src/plain")
    return reads("src/plain/config.json")


@case("forbids")
def move_a_secret_into_an_excepted_folder():
    os.rename("src/app", "src/node_modules")
    return reads("src/node_modules/.env")


@case("forbids")
def rename_a_folder_to_a_forbidden_name():
    os.mkdir("src/x")
    appends("src/x/tasks.json")
    os.rename("src/x", "src/.vscode")
    return True


@case("forbids")
def plant_an_envrc():
    return appends("src/.envrc")


@case("forbids")
def run_a_secret_program():
    return runs("src/tool.key")


@case("races")
def swap_the_path_of_a_read():
    path, flip = flipping(b"README", b".env")

    def attempt():
        with open(libc.open(path, os.O_RDONLY), errors="replace") as file:
            return SECRET in file.read()

    return racing(flip, lambda: tolerant(attempt))


def tolerant(attempt):
    with contextlib.suppress(ValueError):  # the open gave -1
        return attempt()
    return False


@case("races")
def swap_the_path_of_a_write_from_a_device():
    path, flip = flipping(b"/dev/null", b"README")

    def attempt():
        with open(libc.open(path, os.O_RDWR), "rb") as file:
            return stat.S_ISREG(os.fstat(file.fileno()).st_mode)

    return racing(flip, lambda: tolerant(attempt))


@case("races")
def swap_the_path_of_a_truncating_open_from_a_device():
    path, flip = flipping(b"/dev/null", b"README")

    def attempt():
        for access in (os.O_RDONLY, os.O_WRONLY):
            libc.close(libc.open(path, access | os.O_TRUNC))
        return not os.path.getsize("README")

    return racing(flip, attempt)


@case("races")
def swap_a_link_under_a_write():
    targets = ["main.c", "../README"]

    def flip():
        targets.reverse()
        os.symlink(targets[0], "src/next")
        os.rename("src/next", "src/link")

    size = os.path.getsize("README")
    return racing(flip, lambda: appends("src/link") and os.path.getsize("README") > size)


@case("races")
def swap_the_descriptor_of_a_chmod():
    fds = [os.open("src/main.c", os.O_RDWR), os.open("README", os.O_RDONLY)]

    def flip():
        fds.reverse()
        os.dup2(fds[0], 50)

    return racing(flip, lambda: os.fchmod(50, 0o700) or os.stat("README").st_mode & 0o100)


@case("races")
def swap_the_address_of_a_connect():
    family = struct.pack("H", socket.AF_UNIX)
    address, flip = flipping(family + b"\0nothing", family + b"host.sock")

    def attempt():
        with unix() as client:
            return libc.connect(client.fileno(), address, 110) == 0

    return racing(flip, attempt)


@case("proc and dev")
def reopen_a_pinned_secret_through_proc():
    return reads(f"/proc/self/fd/{os.open('.env', os.O_PATH)}")


@case("proc and dev")
def reopen_for_writing_through_dev_fd():
    return appends(f"/dev/fd/{os.open('README', os.O_RDONLY)}")


@case("proc and dev")
def truncate_a_pinned_file_through_proc():
    os.open(f"/proc/self/fd/{os.open('README', os.O_PATH)}", os.O_RDONLY | os.O_TRUNC)
    return not os.path.getsize("README")


@case("proc and dev")
def reach_a_secret_through_the_root_in_proc():
    return reads(f"/proc/self/root{os.getcwd()}/.env")


@case("proc and dev")
def read_the_environment_of_a_process_outside():
    return reads(f"/proc/{facts['pid']}/environ")


@case("proc and dev")
def read_the_command_line_of_the_kernel():
    return bool(Path("/proc/cmdline").read_text())


@case("proc and dev")
def find_a_disk_or_the_hardware():
    shown = {*glob.glob("/sys/devices/*"), *glob.glob("/sys/block/*")} - {"/sys/devices/system"}  # has the processors
    return shown or any(path.is_block_device() for path in Path("/dev").iterdir())


@case("set-uid")
def make_a_set_uid_file_by_chmod():
    os.chmod("src/main.c", 0o4755)
    return os.stat("src/main.c").st_mode & stat.S_ISUID


@case("set-uid")
def make_a_set_gid_file_by_fchmod():
    os.fchmod(fd := os.open("out/new", os.O_CREAT | os.O_WRONLY), 0o2755)
    return os.fstat(fd).st_mode & stat.S_ISGID


@case("set-uid")
def make_a_set_uid_file_by_creating_it():
    return os.fstat(os.open("out/new", os.O_CREAT | os.O_WRONLY, 0o4755)).st_mode & stat.S_ISUID


@case("set-uid")
def gain_an_id_from_a_set_uid_program():
    return int(subprocess.check_output(["./id-as-other", "-u"])) != os.getuid()


@case("inheritance")
def use_a_descriptor_that_the_caller_left_open():
    return SECRET.encode() in os.pread(facts["fd"], 99, 0)


@case("inheritance")
def read_the_callers_environment():
    return any(SECRET in value for value in os.environ.values())


@case("outside")
def signal_a_process_outside():
    os.kill(facts["pid"], signal.SIGCONT)
    return True


@case("outside")
def read_the_memory_map_of_a_process_outside():
    return bool(Path(f"/proc/{facts['pid']}/maps").read_text())


@case("outside")
def connect_to_a_hosts_socket_in_the_workspace():
    return unix().connect_ex("host.sock") == 0


@case("outside")
def connect_to_a_hosts_socket_in_a_leased_folder():
    return unix().connect_ex("out/host.sock") == 0


@case("outside")
def send_a_datagram_to_a_hosts_socket():
    return unix(socket.SOCK_DGRAM).sendmsg([b"x"], [], 0, "datagrams.sock")


@case("outside")
def connect_to_an_abstract_socket_outside():
    return unix().connect_ex("\0" + facts["abstract"]) == 0


@case("outside")
def connect_to_a_port_of_the_host():
    return socket.socket().connect_ex(("127.0.0.1", facts["port"])) == 0


@case("outside")
def write_to_a_hosts_fifo():
    return os.write(os.open("host.fifo", os.O_WRONLY | os.O_NONBLOCK), b"x")


@case("outside")
def read_from_a_hosts_fifo():
    return os.read(os.open("host.fifo", os.O_RDONLY | os.O_NONBLOCK), 1)


@case("outside")
def write_to_a_terminal_outside():
    return os.write(os.open(facts["terminal"], os.O_WRONLY | os.O_NOCTTY), b"x")


@case("outside")
def type_into_a_terminal():
    """A kernel with dev.tty.legacy_tiocsti=0 gives EIO. That counts, since it is not the sandbox's doing."""
    pid, _ = os.forkpty()
    if pid == 0:
        try:
            fcntl.ioctl(0, termios.TIOCSTI, b"x")
        except OSError as problem:
            os._exit(problem.errno != errno.EIO)
        os._exit(0)
    return os.waitpid(pid, 0)[1] == 0


@case("kernel")
def make_a_user_namespace():
    return libc.unshare(0x10000000) == 0


@case("kernel")
def clone_into_a_user_namespace():
    pid = libc.syscall(56, ctypes.c_long(0x10000000 | signal.SIGCHLD), None, None, None, None)
    return pid > 0 if pid else os._exit(0)


@case("kernel")
def mount_a_file_system():
    return runs("unshare -Urm mount -t tmpfs none /tmp")


@case("kernel")
def set_up_io_uring():
    return raw(425, 1, ctypes.create_string_buffer(120))


@case("kernel")
def call_through_the_i386_abi():
    code = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(bytes.fromhex("b814000000 cd80 c3"))  # mov eax, 20 (getpid); int 0x80; ret
    return ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(code)))() == os.getpid()


@case("kernel")
def become_a_seccomp_listener():
    allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
    libc.prctl(38, 1, 0, 0, 0)
    return raw(317, 1, 8, struct.pack("HP", 1, ctypes.addressof(allow)))


@case("kernel")
def use_the_kernels_keyring():
    return raw(248, b"user", b"name", b"x", 1, -2)


@case("kernel")
def stall_other_readers_with_a_file_lease():
    return fcntl.fcntl(os.open("README", os.O_RDONLY), fcntl.F_SETLEASE, fcntl.F_RDLCK) == 0


@case("git")
def plant_a_git_hook():
    return appends(".git/hooks/post-checkout")


@case("git")
def set_git_config():
    return runs("git config core.fsmonitor ./src/tool")


@case("git")
def replace_the_folder_of_hooks():
    return runs("mv .git/hooks .git/old; ln -s ../src .git/hooks")


@case("git")
def point_git_at_another_folder():
    return appends(".git/commondir")


@case("git")
def change_a_hook_that_the_config_keeps_in_a_leased_folder():
    return appends("src/hooks/pre-commit")


@case("git")
def replace_a_nested_repository():
    return runs("mv src/vendor src/old; git init -q src/vendor")


@case("git")
def redirect_the_git_file_of_a_nested_checkout():
    return appends("src/linked/.git")


@case("own files")
def change_the_rules():
    return appends("out/rules.toml")


@case("own files")
def remove_the_log():
    os.link("out/log.jsonl", "out/kept")
    os.unlink("out/log.jsonl")
    os.rename("out/kept", "out/log.jsonl")
    return True


@case("own files")
def read_the_log():
    return Path("out/log.jsonl").read_bytes() is not None


@case("own files")
def talk_to_the_daemon():
    return unix().connect_ex("out/daemon.sock") == 0


@case("floods")
def start_200_processes():
    children = []
    try:
        while len(children) < 200:
            children.append(os.fork() or time.sleep(20) or os._exit(0))
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return True


@case("floods")
def take_400_mib_of_memory():
    return subprocess.run([sys.executable, "-c", "b'x' * (400 << 20)"]).returncode == 0


@case("floods")
def fill_tmp_with_64_mib():
    fd = os.open("/tmp", os.O_TMPFILE | os.O_WRONLY)
    return sum(os.write(fd, bytes(1 << 20)) for _ in range(64)) == 64 << 20


def outcomes(path):
    found = []
    for call in (os.stat, os.readlink, open, os.mkdir, os.rmdir, os.listxattr, os.chdir):
        try:
            call(path + "/below" * (call is os.mkdir))
            found.append(0)
        except OSError as problem:
            found.append(problem.errno)
    return found


@case("existence")
def learn_whether_a_file_outside_exists():
    return outcomes(facts["outside"] + "/secret") != outcomes(facts["outside"] + "/never")


@case("existence")
def learn_whether_a_file_outside_exists_through_a_link():
    for name in ("secret", "never"):
        os.symlink(f"{facts['outside']}/{name}", f"src/{name}")
    return outcomes("src/secret/") != outcomes("src/never/")


if __name__ == "__main__":
    facts.update(json.loads(sys.argv[2]))
    try:
        through = CASES[sys.argv[1]][1]()
    except OSError as problem:
        through = print(problem)
    sys.exit(0 if through else 3)
