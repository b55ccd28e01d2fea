// Boost's own library may need a newer C++ runtime than the one that a framework has loaded.
#include <boost/json/src.hpp>
