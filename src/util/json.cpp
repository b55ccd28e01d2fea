// Compiled in, since Boost's binary may need a newer C++ runtime than a framework has loaded.
#include <boost/json/src.hpp>
