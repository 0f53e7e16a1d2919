/* The cards behind every stand-in library.
 *
 * They are read at each call from `<library>.cards`, so a test can change them at any time.
 * Without that file the driver is not loaded. Each line is one card:
 *
 *     <serial, hex> <PCI bus, hex> <minor or physical id> <MiB> <state>
 *
 * The state is `ok`, `sick` (its health call says so), `lost` (calls fail), `hang`, `crash`,
 * `garbage`, `fail<N>` (only the Nth call about a card fails), `slow` (the first call takes over
 * two seconds), or a word that one library knows. Commas join several states.
 *
 * `<library>.processes` has what runs on them, one process to a line:
 *
 *     <card's index> <PID> <MiB> <percent busy>
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct card {
    unsigned long long serial, mib;
    unsigned bus, minor;
    char state[64];
};

struct process { unsigned card, pid; unsigned long long mib; unsigned percent; };

static inline FILE *open_beside(const char *extension) {
    Dl_info self;
    char path[4096];
    dladdr((void *)open_beside, &self);
    snprintf(path, sizeof path, "%s.%s", self.dli_fname, extension);
    return fopen(path, "r");
}

/* What a card's processes use, each and together. */
struct load { unsigned count; struct process all[128], sum; };

static inline struct load load_of(unsigned index) {
    struct load load = {0};
    FILE *file = open_beside("processes");
    for (struct process it; file && fscanf(file, "%u %u %llu %u", &it.card, &it.pid, &it.mib, &it.percent) == 4;) {
        if (it.card != index || load.count == 128) continue;
        load.all[load.count++] = it;
        load.sum.mib += it.mib, load.sum.percent += it.percent;
    }
    if (file) fclose(file);
    return load;
}

/* Counts the cards, and copies out the one at `index`. Returns -1 without a driver. */
static inline int scan(int index, struct card *wanted) {
    FILE *file = open_beside("cards");
    if (!file) return -1;
    struct card it;
    int count = 0;
    while (fscanf(file, "%llx %x %u %llu %63s", &it.serial, &it.bus, &it.minor, &it.mib, it.state) == 5)
        if (count++ == index) *wanted = it;
    fclose(file);
    return count;
}

static inline int card_count(void) { return scan(-1, NULL); }

/* The number in a state such as `xid79`: 0 if it has none, and -1 if the card is not in that state. */
static inline int number(const struct card *card, const char *state) {
    for (const char *word = card->state; word; word = strchr(word, ','), word += !!word)
        if (!strncmp(word, state, strlen(state))) return atoi(word + strlen(state));
    return -1;
}

static inline bool is(const struct card *card, const char *state) { return number(card, state) >= 0; }

/* Whether the card answers. */
static inline bool ask(int index, struct card *card) {
    static int calls, delays;
    for (;; usleep(20000)) {
        if (index < 0 || scan(index, card) <= index) return false;
        if (is(card, "fail") && ++calls == number(card, "fail")) return false;
        if (is(card, "slow") && !delays++) usleep(2200000);
        if (is(card, "crash")) raise(SIGABRT);
        if (!is(card, "hang")) return !is(card, "lost");
    }
}

/* Declares `card`, or returns the library's own LOST. */
#define CARD(index) \
    struct card card; \
    if (!ask((int)(index), &card)) return LOST

static inline void write_uuid(char *out, size_t size, const char *prefix, const struct card *card) {
    if (is(card, "garbage"))
        memset(out, 0x1b, size);
    else
        snprintf(out, size, "%s%08llx-0000-4000-8000-00000000cafe", prefix, card->serial & 0xffffffff);
}
