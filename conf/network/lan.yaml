# Ten-gigabit Ethernet within one site.
latency: 0.1ms
bandwidth: 10Gbit
