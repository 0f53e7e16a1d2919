/* ROCm SMI, as Hygon ships it. */
#include "cards.h"

enum { NO_DRIVER = 8, LOST = 10 };

int rsmi_init(uint64_t flags) { return card_count() < 0 ? NO_DRIVER : 0; }
int rsmi_num_monitor_devices(uint32_t *count) { return *count = card_count(), 0; }

int rsmi_dev_name_get(uint32_t index, char *name, size_t size) {
    CARD(index);
    return snprintf(name, size, "Stand-in"), 0;
}

int rsmi_dev_unique_id_get(uint32_t index, uint64_t *id) {
    CARD(index);
    *id = card.serial;
    return 0;
}

int rsmi_dev_memory_total_get(uint32_t index, int kind, uint64_t *bytes) {
    CARD(index);
    *bytes = kind == 0 ? card.mib << 20 : 256 << 20;
    return 0;
}

int rsmi_dev_pci_id_get(uint32_t index, uint64_t *address) {
    CARD(index);
    *address = card.bus << 8;
    return 0;
}

int rsmi_dev_memory_usage_get(uint32_t index, int kind, uint64_t *bytes) { return *bytes = kind ? 1 : load_of(index).sum.mib << 20, 0; }
int rsmi_dev_busy_percent_get(uint32_t index, uint32_t *percent) { return *percent = load_of(index).sum.percent, 0; }

struct errors { uint64_t correctable, uncorrectable; };

int rsmi_dev_ecc_count_get(uint32_t index, uint64_t block, struct errors *errors) {
    CARD(index);
    *errors = (struct errors){.correctable = 3, .uncorrectable = is(&card, "sick")};
    return 0;
}

/* Only the independent reader needs this. */
int rsmi_dev_power_cap_get(uint32_t index, uint32_t sensor, uint64_t *microwatts) { return *microwatts = 1e8, 0; }
