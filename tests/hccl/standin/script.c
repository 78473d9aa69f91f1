/* Scripted results, and the record of what happened. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

enum { MAX_RULES = 64, MAX_VALUES = 64, MAX_EVENT_BYTES = 1 << 20 };

typedef struct {
  char call[16];
  uint32_t peer;
  uint16_t local_port;
  int values[MAX_VALUES], count, next;
} rule;

static rule rules[MAX_RULES];
static _Atomic int rule_count;
static char events[MAX_EVENT_BYTES];
static size_t event_bytes;
_Atomic bool recording;

static bool parse_value(const char *word, int *value) {
  static const struct {
    const char *word;
    int value;
  } words[] = {{"done", 0},
               {"pending", SCRIPT_PENDING},
               {"status_error", SCRIPT_STATUS_ERROR},
               {"count_two", SCRIPT_COUNT_TWO},
               {"null", SCRIPT_NULL}};
  for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
    if (strcmp(word, words[i].word) == 0) {
      *value = words[i].value;
      return true;
    }
  }
  char *end;
  *value = (int)strtol(word, &end, 10);
  return *end == '\0' && *value >= 0;
}

static bool parse_rule(char *line, rule *r) {
  char peer[16], *rest;
  int consumed = 0;
  memset(r, 0, sizeof *r);
  if (sscanf(line, "%15s %15s %hu%n", r->call, peer, &r->local_port, &consumed) != 3) return false;
  if (strcmp(peer, "*") != 0 && inet_pton(AF_INET, peer, &r->peer) != 1) return false;
  for (char *word = strtok_r(line + consumed, " ", &rest); word;
       word = strtok_r(NULL, " ", &rest)) {
    if (r->count == MAX_VALUES || !parse_value(word, &r->values[r->count++])) return false;
  }
  return r->count > 0;
}

int StandinScript(const char *script) {
  char *copy = strdup(script), *rest;
  if (!copy) return 1;
  int count = 0, bad_line = 0;
  pthread_mutex_lock(&standin_lock);
  for (char *line = strtok_r(copy, "\n", &rest); line && !bad_line;
       line = strtok_r(NULL, "\n", &rest)) {
    if (count == MAX_RULES || !parse_rule(line, &rules[count])) bad_line = count + 1;
    count++;
  }
  rule_count = bad_line ? 0 : count;
  recording = true;
  pthread_mutex_unlock(&standin_lock);
  free(copy);
  return bad_line;
}

int scripted(const char *call, uint32_t peer, uint16_t local_port) {
  if (rule_count == 0) return 0;
  int value = 0;
  pthread_mutex_lock(&standin_lock);
  for (rule *r = rules; r < rules + rule_count; r++) {
    if (strcmp(r->call, call) == 0 && (!r->peer || r->peer == peer) &&
        (!r->local_port || r->local_port == local_port)) {
      value = r->values[r->next];
      r->next += r->next + 1 < r->count;
      break;
    }
  }
  pthread_mutex_unlock(&standin_lock);
  return value;
}

/* A line that does not fit is left out. */
static void append_formatted(char *text, size_t capacity, size_t *used, const char *format,
                             va_list arguments) {
  int bytes = vsnprintf(text + *used, capacity - *used, format, arguments);
  if (bytes >= 0 && (size_t)bytes < capacity - *used) {
    *used += (size_t)bytes;
    text[(*used)++] = '\n';
  }
}

void append_line(char *text, size_t capacity, size_t *used, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  append_formatted(text, capacity, used, format, arguments);
  va_end(arguments);
}

void record(const char *format, ...) {
  if (!recording) return;
  va_list arguments;
  va_start(arguments, format);
  pthread_mutex_lock(&standin_lock);
  if (event_bytes < sizeof events / 2)
    append_formatted(events, sizeof events, &event_bytes, format, arguments);
  pthread_mutex_unlock(&standin_lock);
  va_end(arguments);
}

HcclResult misuse(const char *kind, HcclResult result) {
  fprintf(stderr, "libhccd stand-in: misuse: %s\n", kind);
  pthread_mutex_lock(&standin_lock);
  /* Half of the room is kept for this, so that other events cannot crowd it out. */
  append_line(events, sizeof events, &event_bytes, "misuse %s", kind);
  pthread_mutex_unlock(&standin_lock);
  return result;
}

size_t StandinEvents(char *text, size_t capacity) {
  pthread_mutex_lock(&standin_lock);
  size_t bytes = event_bytes < capacity ? event_bytes : capacity;
  while (bytes > 0 && events[bytes - 1] != '\n') bytes--;
  memcpy(text, events, bytes);
  event_bytes -= bytes;
  memmove(events, events + bytes, event_bytes);
  pthread_mutex_unlock(&standin_lock);
  return bytes;
}

ip_text dotted(uint32_t ipv4) {
  ip_text ip;
  inet_ntop(AF_INET, &ipv4, ip.text, sizeof ip.text);
  return ip;
}
