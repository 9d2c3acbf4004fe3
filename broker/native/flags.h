/* Flags that libc's headers lack, or define differently from the kernel. */
#pragma once

#include <fcntl.h>
#include <stdint.h>

#if defined(__aarch64__)
#define KERNEL_LARGEFILE 0400000
#else
#define KERNEL_LARGEFILE 0100000
#endif

#define OPEN_ONLY_REGULAR ((uint64_t)1 << 32)
#define PLAIN_OPEN_FLAGS (O_CLOEXEC | O_NOCTTY | O_NONBLOCK | O_NOFOLLOW | KERNEL_LARGEFILE)
#define IS_MOUNT_ROOT 0x2000
