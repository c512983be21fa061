// The round trip of a bare TCP connection on loopback, with both ends polling as a link's threads do.
// Build: cc -O2 round_trip.c -o round_trip
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { MESSAGE_BYTES = 128 };

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

static int put(int socket) {
  static const char message[MESSAGE_BYTES];
  return send(socket, message, sizeof message, 0) == sizeof message;
}

static int get(int socket) {
  char message[MESSAGE_BYTES];
  while (poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, 0) == 0) {
  }
  return recv(socket, message, sizeof message, MSG_WAITALL) == sizeof message;
}

int main(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  int listener = socket(AF_INET, SOCK_STREAM, 0), near = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, (void *)&address, sizeof address) || listen(listener, 1) ||
      getsockname(listener, (void *)&address, &(socklen_t){sizeof address}) ||
      connect(near, (void *)&address, sizeof address))
    return perror("round_trip"), 1;
  int far = accept(listener, NULL, NULL);
  setsockopt(near, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  setsockopt(far, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  if (fork() == 0) {
    close(near);
    while (get(far) && put(far)) {
    }
    return 0;
  }
  close(far);
  long count = 0;
  double start = now();
  for (; now() - start < 0.5; count++)
    if (!put(near) || !get(near)) return perror("round_trip"), 1;
  printf("plain-round-trip %.3f us\n", (now() - start) / count * 1e6);
}
