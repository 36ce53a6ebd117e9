// A driver that describes a card and refuses a context, as when another process holds the card exclusively.
// The build defines VERSION, MAJOR, MINOR and SHARED.
#include <string.h>

enum { DEVICE_UNAVAILABLE = 46 };

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { return *version = VERSION, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = 0, 0; }
int cuDeviceGetName(char* name, int length, int device) { return strcpy(name, "Mock"), 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { return *bytes = 1 << 30, 0; }
int cuDeviceGetUuid_v2(char* uuid, int device) { return memset(uuid, 0, 16), 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return DEVICE_UNAVAILABLE; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  static const int values[256] = {[16] = 64, [38] = 1 << 25, [75] = MAJOR, [76] = MINOR, [97] = SHARED};
  return *value = values[attribute], 0;
}
