// What cases need from the operating system: waiting, threads, other processes, files and captured output.
#pragma once

#include <pthread.h>
#include <stddef.h>
#include <sys/types.h>

#include <initializer_list>
#include <string>

// How long anything waits for something that should happen at once. It is long because test machines are busy.
constexpr int PATIENCE_S = 20;

double now_s();
void sleep_ms(int milliseconds);

// Lets tests/rig/moved_state.py move the session here, if that has started the case. Otherwise it returns at once.
void await_move();

// Polls `condition` until it holds, or patience runs out.
template <class F> bool eventually(F condition) {
  for (double deadline = now_s() + PATIENCE_S; !condition(); sleep_ms(1))
    if (now_s() > deadline) return false;
  return true;
}

// Runs `body` on a new thread, which is joined when this goes out of scope.
template <class F> class Thread {
 public:
  explicit Thread(F body) : body(body) {
    pthread_create(&thread, nullptr, [](void *self) -> void * { return ((Thread *)self)->body(), nullptr; }, this);
  }
  Thread(const Thread &) = delete;
  ~Thread() { pthread_join(thread, nullptr); }

 private:
  F body;
  pthread_t thread;
};

// Runs `body` on a new thread and waits for it.
template <class F> void on_another_thread(F body) { Thread<F> thread(body); }

// The child's exit status, or 128 plus the signal that killed it.
int wait_for_exit(pid_t child);

// This program again, running a HELPER, with a socket between the two. It must succeed.
class Peer {
 public:
  // `words` are the helper's name and arguments. `env` replaces the environment.
  explicit Peer(std::initializer_list<const char *> words, char **env = nullptr);
  // The other end, in the helper.
  static Peer parent() { return Peer(); }
  Peer(const Peer &) = delete;
  ~Peer();

  template <class T> void send(const T &value) { send_bytes(&value, sizeof value, -1); }
  template <class T> T receive() {
    T value;
    receive_bytes(&value, sizeof value);
    return value;
  }
  void send_descriptor(int descriptor) { send_bytes("", 1, descriptor); }
  int receive_descriptor();
  // Hands the turn to the other side, and waits for it.
  void signal() { send('.'); }
  void await() { receive<char>(); }

 private:
  Peer();
  void send_bytes(const void *bytes, size_t size, int descriptor);
  int receive_bytes(void *bytes, size_t size);
  int socket;
  pid_t child = 0;
};

// Collects what is written to a descriptor, from now until `finish`.
class Capture {
 public:
  explicit Capture(int descriptor);
  std::string finish();

 private:
  int descriptor, saved, file;
};

int count_of(const std::string &text, const char *part);

// An empty file with no name.
int scratch_file();
// The path and the contents of a file that was built beside this program.
std::string built_path(const char *name);
std::string built_file(const char *name);

// A figure of /proc/self/status, such as VmHWM, in bytes.
size_t status_bytes(const char *field);
