/* Cambricon's CNDev. A handle is the index plus 100. */
#include "cards.h"

enum { NO_DRIVER = 1, BAD_VERSION = 3, LOST = 6 };
#define VERSIONED(it) if ((it)->version != 6) return BAD_VERSION

struct count { int version; unsigned number; };
struct uuid { int version; char text[37]; uint64_t other; };
struct memory { int64_t total, used, reserved, virtual_total, virtual_used; uint64_t global, pad[16]; };
struct pci { unsigned subsystem, id; uint16_t vendor, subvendor; unsigned domain, bus, device, function; uint16_t module, slot; unsigned pad[8]; };
struct health { int version, health, device_state, driver_state; };

int cndevInit(int reserved) { return card_count() < 0 ? NO_DRIVER : 0; }
int cndevGetDeviceHandleByIndex(int index, int *device) { return *device = 100 + index, 0; }

const char *cndevGetCardNameStringByDevId(int device) {
    struct card card;
    return ask(device - 100, &card) ? "Stand-in" : NULL;
}

int cndevGetDeviceCount(struct count *count) {
    VERSIONED(count);
    count->number = card_count();
    return 0;
}

int cndevGetUUID(struct uuid *uuid, int device) {
    VERSIONED(uuid);
    CARD(device - 100);
    write_uuid(uuid->text, sizeof uuid->text, "", &card);
    return 0;
}

int cndevGetMemoryUsageV2(struct memory *memory, int device) {
    CARD(device - 100);
    *memory = (struct memory){.total = card.mib, .used = load_of(device - 100).sum.mib};
    return 0;
}

struct busy { int version, average, cores[80]; };

int cndevGetDeviceUtilizationInfo(struct busy *busy, int device) {
    VERSIONED(busy);
    *busy = (struct busy){6, load_of(device - 100).sum.percent, {99}};
    return 0;
}

int cndevGetPCIeInfoV2(struct pci *pci, int device) {
    CARD(device - 100);
    *pci = (struct pci){.vendor = 0xcabc, .bus = card.bus, .slot = 9};
    return 0;
}

int cndevGetCardHealthState(struct health *state, int device) {
    VERSIONED(state);
    CARD(device - 100);
    state->health = !is(&card, "sick");
    return 0;
}
