#include "system.h"

#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <vector>

#include "check.h"

#define NEED(...) (TRUE(__VA_ARGS__) ? (void)0 : check::give_up())

namespace {

// Where a helper finds its socket.
constexpr int PEER_DESCRIPTOR = 200;

std::string own_path() {
  char path[4096];
  ssize_t length = readlink("/proc/self/exe", path, sizeof path);
  NEED(length > 0);
  return std::string(path, length);
}

std::string contents(int file) {
  struct stat status;
  NEED(fstat(file, &status) == 0);
  std::string text(status.st_size, 0);
  NEED(pread(file, text.data(), text.size(), 0) == status.st_size);
  return text;
}

// One message of a Peer, with room for a descriptor.
struct Message {
  Message(const void *bytes, size_t size) : part{(void *)bytes, size} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = sizeof control;
  }
  iovec part;
  msghdr header = {};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
};

}  // namespace

double now_s() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

void sleep_ms(int milliseconds) { usleep(milliseconds * 1000); }

int wait_for_exit(pid_t child) {
  int status;
  NEED(waitpid(child, &status, 0) == child);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

Peer::Peer() : socket(PEER_DESCRIPTOR) {}

Peer::Peer(std::initializer_list<const char *> words, char **env) {
  int ends[2];
  NEED(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
  std::string program = own_path();
  std::vector<const char *> argv = {program.c_str()};
  argv.insert(argv.end(), words);
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], PEER_DESCRIPTOR);
  NEED(posix_spawn(&child, argv[0], &actions, nullptr, (char **)argv.data(), env ? env : environ) == 0);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  socket = ends[0];
}

Peer::~Peer() {
  close(socket);
  if (child) EQ(wait_for_exit(child), 0);
}

void Peer::send_bytes(const void *bytes, size_t size, int descriptor) {
  Message message(bytes, size);
  if (descriptor < 0) {
    message.header.msg_controllen = 0;
  } else {
    cmsghdr *control = CMSG_FIRSTHDR(&message.header);
    control->cmsg_len = CMSG_LEN(sizeof descriptor);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(control), &descriptor, sizeof descriptor);
  }
  NEED(sendmsg(socket, &message.header, MSG_NOSIGNAL) == (ssize_t)size);
}

int Peer::receive_bytes(void *bytes, size_t size) {
  Message message(bytes, size);
  NEED(recvmsg(socket, &message.header, 0) == (ssize_t)size);
  int descriptor = -1;
  if (cmsghdr *control = CMSG_FIRSTHDR(&message.header)) memcpy(&descriptor, CMSG_DATA(control), sizeof descriptor);
  return descriptor;
}

int Peer::receive_descriptor() {
  char byte;
  return receive_bytes(&byte, 1);
}

Capture::Capture(int descriptor) : descriptor(descriptor), saved(dup(descriptor)), file(scratch_file()) {
  fflush(nullptr);
  dup2(file, descriptor);
}

std::string Capture::finish() {
  fflush(nullptr);
  dup2(saved, descriptor);
  return contents(file);
}

int count_of(const std::string &text, const char *part) {
  int count = 0;
  for (size_t at = text.find(part); at != text.npos; at = text.find(part, at + 1)) count++;
  return count;
}

int scratch_file() {
  FILE *file = tmpfile();
  NEED(file);
  return fileno(file);
}

std::string built_path(const char *name) {
  std::string program = own_path();
  return program.substr(0, program.rfind('/') + 1) + name;
}

std::string built_file(const char *name) {
  FILE *file = fopen(built_path(name).c_str(), "rb");
  NEED(file);
  std::string text = contents(fileno(file));
  fclose(file);
  return text;
}

size_t status_bytes(const char *field) {
  FILE *status = fopen("/proc/self/status", "r");
  char line[256];
  size_t kibibytes = 0;
  while (fgets(line, sizeof line, status))
    if (!strncmp(line, field, strlen(field))) kibibytes = atol(line + strlen(field) + 1);
  fclose(status);
  return kibibytes << 10;
}

void await_move() {
  const char *moved = getenv("MOVED_FILE");
  if (!moved) return;
  printf("%d holding\n", getpid());
  fflush(stdout);
  while (access(moved, F_OK) != 0) sleep_ms(10);
}
