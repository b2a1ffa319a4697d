# Sites on one continent, with a round trip of 40 ms.
latency: 20ms
bandwidth: 100Mbit
