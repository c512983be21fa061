// Stands in for nvidia-cuda-mps-control. With -f it is the daemon, which prints each message that it gets. Otherwise it
// passes a command from its input on to the daemon. SECRET names a file that the daemon must not be able to read.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static int serve(int listener, struct sockaddr_un *address) {
#ifdef BROKEN
  puts("no GPU allows MPS");
  return 1;
#endif
  printf("daemon %d\nsecret %s\n", getpid(), fopen(SECRET, "r") ? "read" : "refused");
  fflush(stdout);
  unlink(address->sun_path);
  if (bind(listener, (void *)address, sizeof *address) || listen(listener, 16)) return 1;
  for (;;) {
    char message[100] = {0};
    int peer = accept(listener, NULL, NULL);
    if (read(peer, message, sizeof message - 1) > 0) puts(message), fflush(stdout);
    if (!strcmp(message, "get_server_list")) dprintf(peer, "%d\n", getpid());
    if (!strcmp(message, "quit")) return 0;
    close(peer);
  }
}

int main(int argc, char **argv) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "%s/control", getenv("CUDA_MPS_PIPE_DIRECTORY"));
  int own = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  if (argc > 1 && !strcmp(argv[1], "-f")) return serve(own, &address);
  char command[100], answer[100] = {0};
  if (scanf("%99[^\n]", command) != 1 || connect(own, (void *)&address, sizeof address)) return 1;
  if (write(own, command, strlen(command)) < 0 || read(own, answer, sizeof answer - 1) < 0) return 1;
  fputs(answer, stdout);
}
