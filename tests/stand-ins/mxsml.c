/* MetaX's MXSML. */
#include "cards.h"

enum { NO_DRIVER = 2, LOST = 6 };

struct info { unsigned id, type; char address[32]; unsigned gpu, node; char uuid[96]; int brand, mode; char name[32]; };
struct memory { long visible_total, visible_used, vram_total, vram_used, xtt_total, xtt_used; };
struct errors { unsigned sram_ce, sram_ue, dram_ce, dram_ue, retired; };

int mxSmlInit(void) { return card_count() < 0 ? NO_DRIVER : 0; }
unsigned mxSmlGetDeviceCount(void) { return card_count(); }

int mxSmlGetDeviceInfo(unsigned index, struct info *info) {
    CARD(index);
    *info = (struct info){.id = index, .name = "Stand-in"};
    snprintf(info->address, sizeof info->address, "0000:%02x:00.0", card.bus);
    write_uuid(info->uuid, sizeof info->uuid, "GPU-", &card);
    return 0;
}

int mxSmlGetMemoryInfo(unsigned index, struct memory *memory) {
    CARD(index);
    *memory = (struct memory){.visible_total = 1024, .vram_total = card.mib << 10, .vram_used = load_of(index).sum.mib << 10};
    return 0;
}

int mxSmlGetDeviceIpUsage(unsigned index, int unit, int *percent) { return *percent = unit == 4 ? load_of(index).sum.percent : 99, 0; }

int mxSmlGetTotalEccErrors(unsigned index, struct errors *errors) {
    CARD(index);
    *errors = (struct errors){.dram_ce = 3, .dram_ue = is(&card, "sick"), .retired = 1};
    return 0;
}

/* Only the independent reader needs these. */
int mxSmlGetMacaVersion(char *version, unsigned *size) { return strcpy(version, "3.5.0"), 0; }
int mxSmlGetDeviceVersion(unsigned index, int unit, char *version, unsigned *size) { return strcpy(version, "3.6"), 0; }
int mxSmlGetBoardPowerLimit(unsigned index, unsigned *milliwatts) { return *milliwatts = 1000, 0; }
