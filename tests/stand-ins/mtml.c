/* MThreads' MTML. Handles of devices and of their memory are the index plus one. */
#include "cards.h"

enum { NO_DRIVER = 1, LOST = 5 };
typedef uintptr_t handle;

struct pci { char address[32]; unsigned segment, bus, device, id, subsystem, bus_width; float speeds[2]; unsigned widths[2], generations[2]; int pad[6]; };

int mtmlLibraryInit(handle *library) { return *library = 1, card_count() < 0 ? NO_DRIVER : 0; }
int mtmlLibraryCountDevice(handle library, unsigned *count) { return *count = card_count(), 0; }
int mtmlLibraryInitDeviceByIndex(handle library, unsigned index, handle *device) { return *device = index + 1, 0; }
int mtmlLibraryFreeDevice(handle device) { return 0; }
int mtmlDeviceInitMemory(handle device, handle *memory) { return *memory = device, 0; }
int mtmlDeviceFreeMemory(handle memory) { return 0; }
int mtmlDeviceInitGpu(handle device, handle *gpu) { return *gpu = device, 0; }
int mtmlDeviceFreeGpu(handle gpu) { return 0; }
int mtmlGpuGetUtilization(handle gpu, unsigned *percent) { return *percent = load_of(gpu - 1).sum.percent, 0; }
int mtmlMemoryGetUsed(handle memory, unsigned long long *bytes) { return *bytes = load_of(memory - 1).sum.mib << 20, 0; }

int mtmlDeviceGetName(handle device, char *name, unsigned size) {
    CARD(device - 1);
    return snprintf(name, size, "Stand-in"), 0;
}

int mtmlDeviceGetUUID(handle device, char *uuid, unsigned size) {
    CARD(device - 1);
    write_uuid(uuid, size, "", &card);
    return 0;
}

int mtmlDeviceGetPciInfo(handle device, struct pci *pci) {
    CARD(device - 1);
    *pci = (struct pci){.bus = card.bus, .id = 0x1ed5};
    return 0;
}

int mtmlMemoryGetTotal(handle memory, unsigned long long *bytes) {
    CARD(memory - 1);
    *bytes = card.mib << 20;
    return 0;
}

int mtmlMemoryGetEccErrorCounter(handle memory, int kind, int period, int place, unsigned long long *count) {
    CARD(memory - 1);
    *count = kind == 1 && period == 0 && place == 1 ? is(&card, "sick") : 7;
    return 0;
}

/* Only the independent reader needs these. */
int mtmlLibraryInitSystem(handle library, handle *system) { return *system = 1, 0; }
int mtmlLibraryFreeSystem(handle system) { return 0; }
int mtmlSystemGetDriverVersion(handle system, char *version, unsigned size) { return snprintf(version, size, "3.0"), 0; }
int mtmlDeviceCountGpuCores(handle device, unsigned *cores) { return *cores = 4096, 0; }
