#include "check.h"

#include <cuda_runtime_api.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <atomic>
#include <initializer_list>

#include "userfaultfd.h"

namespace check {
namespace {

constexpr int SKIPPED_STATUS = 77;
// A check in a loop could otherwise print thousands of lines.
constexpr int MOST_REPORTS = 40;

Entry *first, **last = &first;
std::atomic<int> failed;
std::atomic<bool> main_returned;
thread_local Place reached;
char **arguments;
// A copy of standard output, which some cases redirect.
int report_fd = STDOUT_FILENO;

const char *base_name(const char *path) { return strrchr(path, '/') ? strrchr(path, '/') + 1 : path; }

__attribute__((format(printf, 2, 3))) bool fail(Place place, const char *format, ...) {
  char detail[600];
  va_list values;
  va_start(values, format);
  vsnprintf(detail, sizeof detail, format, values);
  va_end(values);
  if (failed++ < MOST_REPORTS)
    dprintf(report_fd, "%s:%d: %.90s: %s\n", base_name(place.file), place.line, place.text, detail);
  // In an exit handler the status is already chosen.
  if (main_returned) give_up();
  return false;
}

void name_last_check(int number) {
  if (reached.file)
    dprintf(report_fd, "%s:%d: %.90s: the last check reached\n", base_name(reached.file), reached.line, reached.text);
  signal(number, SIG_DFL);
  raise(number);
}

}  // namespace

Entry::Entry(const char *name, const char *tags, void (*body)()) : name(name), tags(tags), body(body) {
  *last = this;
  last = &next;
}

void reach(Place place) { reached = place; }

Outcome outcome(cudaError_t actual, int expected) {
  if (actual != cudaSuccess) cudaGetLastError();
  return {actual, expected};
}

bool status(Outcome outcome, Place place) {
  // The runtime and the driver number their errors alike, so the runtime's names serve both.
  return outcome.actual == outcome.expected || fail(place, "expected %d, got %d (%s)", outcome.expected, outcome.actual,
                                                    cudaGetErrorName((cudaError_t)outcome.actual));
}

bool equal(Pair pair, Place place, long index) {
  if (pair.actual == pair.expected) return true;
  if (index >= 0) return fail(place, "at i = %ld, expected %.20Lg, got %.20Lg", index, pair.expected, pair.actual);
  return fail(place, "expected %.20Lg, got %.20Lg", pair.expected, pair.actual);
}

bool same_text(const char *actual, const char *expected, Place place) {
  return (actual && !strcmp(actual, expected)) ||
         fail(place, "expected \"%s\", got \"%s\"", expected, actual ? actual : "(null)");
}

bool same_bytes(const void *actual, const void *expected, size_t size, Place place) {
  if (!memcmp(actual, expected, size)) return true;
  auto *a = (const unsigned char *)actual, *e = (const unsigned char *)expected;
  size_t at = 0;
  while (at + 1 < size && a[at] == e[at]) at++;
  return fail(place, "at byte %zu of %zu, expected %d, got %d", at, size, e[at], a[at]);
}

int failures() { return failed; }

void give_up() { _exit(1); }

void skip(const char *reason) {
  dprintf(report_fd, "%s\n", reason);
  _exit(failed ? 1 : SKIPPED_STATUS);
}

const char *argument(int index) {
  for (int i = 0; i < index; i++)
    if (!arguments[i]) return nullptr;
  return arguments[index];
}

}  // namespace check

int main(int argc, char **argv) {
  using namespace check;
  bool listing = argc == 2 && !strcmp(argv[1], "--list");
  for (Entry *entry = first; entry; entry = entry->next) {
    if (listing && entry->tags) printf("%s %s\n", entry->name, entry->tags);
    if (argc < 2 || strcmp(argv[1], entry->name)) continue;
    arguments = argv + 2;
    report_fd = dup(STDOUT_FILENO);
    for (int number : {SIGSEGV, SIGBUS, SIGABRT, SIGTERM}) signal(number, name_last_check);
    TRUE(restrict_userfaultfd());
    entry->body();
    main_returned = true;
    return failed ? 1 : 0;
  }
  if (!listing) fprintf(stderr, "usage: %s CASE; --list prints the cases\n", argv[0]);
  return listing ? 0 : 2;
}
