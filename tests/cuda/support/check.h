// Cases and checks. `PROGRAM --list` prints a program's cases, and `PROGRAM CASE` runs one.
//
// A failed check prints its line with the expected and the actual value, and the case goes on, so that one run shows
// every difference between two drivers. Only MUST ends a case early.
#pragma once

#include <driver_types.h>
#include <stddef.h>

// CASE(name) { ... } or CASE(name, "tags") { ... }. The tags, separated by spaces, are:
//   alone       nothing else may use the GPU meanwhile, as the case reads the free memory or needs a quick driver
//   all-gpus    the case gets every GPU of the server, not one
//   one-host    the case is run only over the Unix socket
//   outboard    the case is about Outboard, and is not run on NVIDIA's driver alone
//   NAME=VALUE  an environment variable
#define CASE(name, ...) DEFINE_ENTRY(name, "" __VA_ARGS__)
// Like a case, but not listed: a case or the runner starts it.
#define HELPER(name) DEFINE_ENTRY(name, nullptr)
#define DEFINE_ENTRY(name, tags)                                  \
  static void entry_##name();                                     \
  static check::Entry register_##name(#name, tags, entry_##name); \
  static void entry_##name()

#define AT(text) check::reach({__FILE__, __LINE__, text})
#define CHECK_WITH(function, text, ...) check::function((AT(text), __VA_ARGS__), {__FILE__, __LINE__, text})

// These take a call of the runtime or of the driver.
#define OK(...) CHECK_WITH(status, #__VA_ARGS__, check::outcome(__VA_ARGS__, 0))
#define FAILS(call, code) CHECK_WITH(status, #call, check::outcome(call, code))
#define MUST(...) (CHECK_WITH(status, #__VA_ARGS__, check::outcome(__VA_ARGS__, 0)) ? (void)0 : check::give_up())
// The value that a successful call stores in `out`.
#define GET(type, ...)                                                \
  [&] {                                                               \
    check::Same<type> out{};                                          \
    CHECK_WITH(status, #__VA_ARGS__, check::outcome(__VA_ARGS__, 0)); \
    return out;                                                       \
  }()

#define EQ(actual, expected) CHECK_WITH(equal, #actual, check::pair(actual, expected))
#define TRUE(...) CHECK_WITH(equal, #__VA_ARGS__, check::pair(bool(__VA_ARGS__), true))
#define SAME_TEXT(actual, expected) check::same_text(actual, expected, {__FILE__, __LINE__, #actual})
#define SAME_BYTES(actual, expected, size) check::same_bytes(actual, expected, size, {__FILE__, __LINE__, #actual})
// Compares two expressions in `i`, for i from 0 up to `count`, and reports the first difference.
#define EACH(count, actual, expected) EACH_NAMED(#actual, count, actual, expected)
#define EACH_NAMED(text, count, actual, expected) \
  for (long i = 0, end_ = (count); i < end_; i++) \
    if (!check::equal(check::pair(actual, expected), {__FILE__, __LINE__, text}, i)) break

namespace check {

template <class T> using Same = T;

struct Entry {
  Entry(const char *name, const char *tags, void (*body)());
  const char *name, *tags;
  void (*body)();
  Entry *next = nullptr;
};

struct Place {
  const char *file;
  int line;
  const char *text;
};

struct Outcome {
  int actual, expected;
};

// Wide enough for every 64-bit integer, pointer and double.
struct Pair {
  long double actual, expected;
};

template <class T> long double widen(T value) { return (long double)value; }
template <class T> long double widen(T *value) { return (long double)(size_t)value; }
inline long double widen(decltype(nullptr)) { return 0; }
template <class A, class E> Pair pair(A actual, E expected) { return {widen(actual), widen(expected)}; }

// Takes a runtime error out of cudaGetLastError, where it would fail a later check too.
Outcome outcome(cudaError_t actual, int expected);
inline Outcome outcome(int actual, int expected) { return {actual, expected}; }

// Notes the latest check, to name it after a crash or a hang.
void reach(Place place);
bool status(Outcome outcome, Place place);
bool equal(Pair pair, Place place, long index = -1);
bool same_text(const char *actual, const char *expected, Place place);
bool same_bytes(const void *actual, const void *expected, size_t size, Place place);
int failures();
[[noreturn]] void give_up();
// Only for what the machine lacks, such as a second GPU.
[[noreturn]] void skip(const char *reason);
// The words after the entry's name on the command line; null past the last.
const char *argument(int index);

}  // namespace check
