// Lets a program behave as if it ran where userfaultfd is restricted.
#pragma once

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

// Restricts userfaultfd for this process and its children, as the variable USERFAULTFD says. Returns whether it could.
//   unprivileged  it serves only faults in user mode, as for an ordinary user of most distributions
//   forbidden     it is refused, as under Docker's default profile
inline bool restrict_userfaultfd() {
  // The flag and the request are spelled out, as older headers lack them.
  constexpr unsigned USER_MODE_ONLY = 1, NEW_THROUGH_DEVICE = 0xaa00;
  const char *limit = getenv("USERFAULTFD");
  if (!limit || !*limit) return true;
  bool is_unprivileged = !strcmp(limit, "unprivileged");
  if (!is_unprivileged && strcmp(limit, "forbidden")) return false;
  sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 2),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[0])),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, is_unprivileged ? USER_MODE_ONLY : 0, 4, 3),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ioctl, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[1])),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, NEW_THROUGH_DEVICE, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}
