/* Ascend's DCMI. With -DSECOND it is a 950's, with -DOLD it has only the older calls and DDR.
 * Card numbers start at 10. Each card has an NPU and a controller. With -DDUO one card has
 * two NPUs, which are the first two lines. Further state: `unshared`. */
#include "cards.h"

enum { LOST = -8008, NO_DRIVER = -8012, UNSUPPORTED = -8255, FIRST_CARD = 10 };

struct die { unsigned words[5]; };
struct chip { char type[32], name[32], version[32]; unsigned cores; };
struct hbm { unsigned long long size; unsigned frequency; unsigned long long used; int heat; unsigned bandwidth; };
struct ddr { unsigned long long size, available; unsigned frequency; unsigned long long pages[3]; unsigned use; char reserved[60]; };
struct pci { unsigned vendor, subvendor, id, subdevice; int domain; unsigned bus, device, function; char reserved[32]; };

#ifndef DUO
#define DUO 0
#endif
#ifdef SECOND
#define MODEL "Ascend950PR"
#else
#define MODEL "910B2"
#endif

static int die(int id, struct die *die) {
    CARD(id);
    *die = (struct die){{card.serial >> 32, card.serial, 0xa, 0x140c979, 0x3039}};
    return 0;
}

static int chip(int id, struct chip *chip) {
    CARD(id);
    *chip = (struct chip){"Ascend", MODEL, "V1", 24};
    return 0;
}

static int hbm(int id, struct hbm *hbm) {
    CARD(id);
#ifdef OLD
    card.mib = 0;
#endif
    *hbm = (struct hbm){.size = card.mib, .frequency = 1600, .used = load_of(id).sum.mib};
    return 0;
}

static int pci(int id, struct pci *pci) {
    CARD(id);
    *pci = (struct pci){.vendor = 0x19e5, .bus = card.bus};
    return 0;
}

static int physical(unsigned id, unsigned *number) {
    CARD(id);
    *number = card.minor;
    return 0;
}

static int health(int id, unsigned *alarm) {
    CARD(id);
    *alarm = is(&card, "sick") ? 2 : is(&card, "garbage") ? 0x1b1b1b1b : 0;
    return 0;
}

static int busy(int id, int type, unsigned *percent) {
    CARD(id);
    return *percent = type == 2 ? load_of(id).sum.percent : 99, 0;
}

struct running { int pid; unsigned long long bytes; };

static int processes(int id, struct running *rows, int *count) {
    CARD(id);
    struct load load = load_of(id);
    for (*count = 0; *count < (int)load.count; ++*count)
        rows[*count] = (struct running){load.all[*count].pid, load.all[*count].mib << 20};
    return 0;
}

static int list(int *ids, int *count, int first) {
    *count = card_count();
    for (int index = 0; index < *count; index++) ids[index] = first + index;
    return *count < 0 ? NO_DRIVER : 0;
}

#ifdef SECOND
int dcmi_init(void) { return UNSUPPORTED; }
int dcmiv2_init(void) { return card_count() < 0 ? NO_DRIVER : 0; }
int dcmiv2_get_device_list(int *ids, int *count, int capacity) { return list(ids, count, 0); }
int dcmiv2_get_device_type(int id, int *type) { return *type = 0, 0; }
int dcmiv2_get_chip_phy_id_by_dev_id(unsigned id, unsigned *out) { return physical(id, out); }
int dcmiv2_get_device_die_id(int id, int type, struct die *out) { return type == 2 ? die(id, out) : UNSUPPORTED; }
int dcmiv2_get_device_chip_info(int id, struct chip *out) { return chip(id, out); }
int dcmiv2_get_device_hbm_info(int id, struct hbm *out) { return hbm(id, out); }
int dcmiv2_get_device_pcie_info(int id, struct pci *out) { return pci(id, out); }
int dcmiv2_get_device_health(int id, unsigned *out) { return health(id, out); }
int dcmiv2_get_device_utilization_rate(int id, int type, unsigned *out) { return busy(id, type, out); }
int dcmiv2_get_device_proc_mem_info(int id, struct running *rows, int *count) { return processes(id, rows, count); }
#else
int dcmi_init(void) { return card_count() < 0 ? NO_DRIVER : 0; }

int dcmi_get_card_list(int *count, int *cards, int capacity) {
    int status = list(cards, count, FIRST_CARD);
    if (DUO) *count = 1;
    return status;
}

int dcmi_get_device_num_in_card(int c, int *count) { return *count = 2, 0; }
int dcmi_get_device_type(int c, int d, int *type) { return *type = d && !DUO, 0; }
int dcmi_get_device_logic_id(int *id, int c, int d) { return *id = c - FIRST_CARD + d, 0; }
int dcmi_get_device_phyid_from_logicid(unsigned id, unsigned *out) { return physical(id, out); }
int dcmi_get_device_hbm_info(int c, int d, struct hbm *out) { return hbm(c - FIRST_CARD + d, out); }
int dcmi_get_device_pcie_info_v2(int c, int d, struct pci *out) { return pci(c - FIRST_CARD + d, out); }
int dcmi_get_device_health(int c, int d, unsigned *out) { return health(c - FIRST_CARD + d, out); }
int dcmi_get_device_utilization_rate(int c, int d, int type, unsigned *out) { return busy(c - FIRST_CARD + d, type, out); }
int dcmi_get_device_resource_info(int c, int d, struct running *rows, int *count) { return processes(c - FIRST_CARD + d, rows, count); }
#ifdef OLD
int dcmi_get_device_die(int c, int d, struct die *out) { return die(c - FIRST_CARD + d, out); }
int dcmi_get_device_chip_info(int c, int d, struct chip *out) { return chip(c - FIRST_CARD + d, out); }

int dcmi_get_device_memory_info_v3(int c, int d, struct ddr *out) {
    CARD(c - FIRST_CARD + d);
    *out = (struct ddr){.size = card.mib, .available = card.mib - load_of(c - FIRST_CARD + d).sum.mib};
    return 0;
}
#else
int dcmi_get_device_die_v2(int c, int d, int type, struct die *out) { return type == 1 ? die(c - FIRST_CARD + d, out) : UNSUPPORTED; }
int dcmi_get_device_chip_info_v2(int c, int d, struct chip *out) { return chip(c - FIRST_CARD + d, out); }

int dcmi_get_device_share_enable(int c, int d, int *enabled) {
    CARD(c - FIRST_CARD + d);
    *enabled = !is(&card, "unshared");
    return 0;
}
#endif

/* Only the independent reader needs this. */
int dcmi_get_driver_version(char *version, unsigned size) { return snprintf(version, size, "25.5.0"), 0; }
#endif
