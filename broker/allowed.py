"""The system calls that are not trapped but allowed, in named groups, each with its reason.

Any call that is neither here nor in `traps` gives ENOSYS, so that libc falls back: clone3 and io_uring among them.
Where a machine lacks an old call, such as `poll`, its successor in `kernel/arch.py` stands in its place.
"""

from typing import NamedTuple


class Allowed(NamedTuple):
    reason: str
    calls: str


FLOOR = {
    "descriptors": Allowed(
        "They use what was already opened, and the open was decided.",
        """read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek close close_range dup dup2
        dup3 fcntl flock ioctl fsync fdatasync sync syncfs sync_file_range ftruncate fallocate fadvise64 readahead
        sendfile splice tee vmsplice copy_file_range cachestat pipe pipe2 eventfd eventfd2 memfd_create
        io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents""",
    ),
    "looking": Allowed(
        "They show names and metadata of the sandbox's own tree, never a file's content.",
        """stat lstat statx statfs fstatfs readlink readlinkat getdents getdents64 getcwd chdir fchdir
        umask getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr
        inotify_init inotify_init1 inotify_rm_watch""",
    ),
    "memory": Allowed(
        "They change the caller's own memory, which the cgroup limits.",
        """brk mmap munmap mremap mprotect madvise msync mincore mlock mlock2 munlock mlockall munlockall membarrier
        mseal pkey_alloc pkey_free pkey_mprotect map_shadow_stack get_mempolicy set_mempolicy mbind""",
    ),
    "waiting": Allowed(
        "They only wait, or read a clock.",
        """poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
        futex futex_waitv futex_wake futex_wait futex_requeue nanosleep clock_nanosleep pause restart_syscall
        clock_gettime clock_getres gettimeofday time times alarm getitimer setitimer
        timer_create timer_delete timer_gettime timer_settime timer_getoverrun
        timerfd_create timerfd_gettime timerfd_settime""",
    ),
    "signals": Allowed(
        "The PID namespace keeps them inside the sandbox.",
        """rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait rt_sigqueueinfo
        rt_tgsigqueueinfo sigaltstack signalfd signalfd4 kill tkill tgkill pidfd_open pidfd_send_signal""",
    ),
    "process": Allowed(
        "They read or narrow the state of the sandbox's processes. Only the sandbox's own ids are mapped.",
        """exit exit_group wait4 waitid getpid getppid gettid getpgid getpgrp setpgid getsid setsid
        getuid geteuid getgid getegid getresuid getresgid getgroups setuid setgid setreuid setregid setresuid setresgid
        setfsuid setfsgid setgroups capget capset prctl arch_prctl set_tid_address set_robust_list rseq personality
        getrlimit setrlimit prlimit64 getrusage getpriority setpriority ioprio_get ioprio_set getcpu
        sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_setparam sched_getscheduler
        sched_setscheduler sched_getattr sched_setattr sched_get_priority_max sched_get_priority_min
        sched_rr_get_interval uname sysinfo getrandom
        landlock_create_ruleset landlock_add_rule landlock_restrict_self""",
    ),
    "sockets": Allowed(
        "The network namespace has only loopback, and bind and connect are trapped.",
        """socketpair listen accept accept4 shutdown getsockname getpeername getsockopt setsockopt
        sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg""",
    ),
    "ipc": Allowed(
        "The IPC namespace keeps them inside the sandbox.",
        """shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl
        mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr""",
    ),
}

STRICT = Allowed(
    "Enough to start one program, read files and compute in threads. Trapped calls count too, and no other exists.",
    """read pread64 readv write writev pwrite64 lseek close dup dup2 dup3 fcntl ioctl fsync ftruncate
    openat access stat fstat newfstatat statx readlink getdents64 getcwd chdir unlink rename mkdir
    brk mmap munmap mremap mprotect madvise mbind futex poll clock_gettime clock_nanosleep restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn tgkill clone exit exit_group getpid gettid getuid geteuid getgid getegid
    arch_prctl set_tid_address prlimit64 sched_getaffinity sched_yield uname getrandom""",
)

WASM = Allowed(
    "What wasmtime needs beside STRICT: its memory and threads, and the file calls of WASI.",
    """sigaltstack memfd_create membarrier rseq set_robust_list epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
    clock_getres lstat fdatasync fadvise64 preadv pwritev readlinkat faccessat2 openat2 mkdirat unlinkat renameat linkat
    symlinkat utimensat""",
)

BROKER = Allowed(
    "What Python's threads and the handlers need. The broker starts no process, and enters or makes no namespace.",
    """read pread64 write writev close dup fcntl ioctl poll ppoll lseek fstat newfstatat statx stat lstat getdents64
    getcwd open openat openat2 readlink readlinkat access faccessat faccessat2 chdir fchdir umask
    mkdir mkdirat mknodat symlink symlinkat linkat unlink unlinkat rmdir renameat2
    chmod fchmodat chown fchownat truncate utimensat setxattr removexattr memfd_create inotify_add_watch
    ftruncate pwrite64 getxattr listxattr flistxattr flock sched_setaffinity sched_setscheduler
    socket listen bind connect accept4 getsockopt getsockname getpeername setsockopt shutdown sendto sendmsg recvfrom
    recvmsg pidfd_send_signal process_vm_readv process_vm_writev pidfd_open pidfd_getfd
    brk mmap munmap mremap mprotect madvise
    futex clock_gettime clock_nanosleep pselect6 select restart_syscall sched_yield getrandom
    rt_sigaction rt_sigprocmask rt_sigreturn tgkill getpid gettid set_robust_list rseq exit exit_group""",
)

TRACER = Allowed(
    "What Python's threads need, and tracing. The tracer reads /proc, and changes no file.",
    """read write close fcntl fstat newfstatat stat getdents64 openat ptrace waitid
    sendto sendmsg recvfrom recvmsg getsockname getsockopt brk mmap munmap mremap mprotect madvise
    futex clock_gettime clock_nanosleep restart_syscall sched_yield getrandom rt_sigtimedwait
    rt_sigaction rt_sigprocmask rt_sigreturn tgkill getpid gettid set_robust_list rseq exit exit_group""",
)

RELAY = Allowed(
    "What trio, OpenSSL and sockets need. The relay starts no process, and has no file but its own memfds.",
    """read write close fcntl ioctl poll ppoll lseek fstat newfstatat openat memfd_create pipe2 splice eventfd2
    epoll_create1 epoll_ctl epoll_wait epoll_pwait socket socketpair bind connect accept4 shutdown
    getsockopt setsockopt getsockname getpeername sendto sendmsg recvfrom recvmsg
    brk mmap munmap mremap mprotect madvise futex clock_gettime clock_nanosleep restart_syscall getrandom
    rt_sigaction rt_sigprocmask rt_sigreturn getpid gettid set_robust_list rseq exit exit_group""",
)
