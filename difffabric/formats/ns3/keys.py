"""The keys of an ns-3 config: those that are read, their defaults, and those that are not."""

import re

from difffabric.formats.ns3.ecn_maps import MAP_KEYS
from difffabric.formats.ns3.laws import KNOB_KEYS

# What HPCC's simulator takes for a key that a config leaves out.
DEFAULTS = {
    "CC_MODE": "1",
    "ENABLE_QCN": "1",
    "ALPHA_RESUME_INTERVAL": "55",
    "RATE_DECREASE_INTERVAL": "4",
    "FAST_RECOVERY_TIMES": "5",
    "MIN_RATE": "100Mb/s",
    "CLAMP_TARGET_RATE": "0",
    "HAS_WIN": "1",
    "GLOBAL_T": "1",
    "VAR_WIN": "0",
    "ACK_HIGH_PRIO": "0",
    "PACKET_PAYLOAD_SIZE": "1000",
    "BUFFER_SIZE": "16",
    "ERROR_RATE_PER_LINK": "0",
    "LINK_DOWN": "0",
    "MULTI_RATE": "1",
    "L2_ACK_INTERVAL": "1",
    "DCTCP_RATE_AI": "1000Mb/s",
    "U_TARGET": "0.95",
    "MI_THRESH": "5",
    "FAST_REACT": "1",
}
# The only value of each key that is modelled, and what any other asks for.
MODELLED = {
    "RATE_BOUND": (1, "senders that ignore their rate"),
    "ENABLE_PFC": (1, "the way in which that simulator drops"),
    "ENABLE_IRN": (0, "IRN's loss recovery"),
    "LB_MODE": (0, "load balancing other than ECMP"),
    "NIC_TOTAL_PAUSE_TIME": (0, "a NIC that pauses itself"),
}
MODELLED_OF_HPCC = {
    "MULTI_RATE": (0, "a rate for each hop"),
    "SAMPLE_FEEDBACK": (0, "feedback only from hops that queue"),
}
STOP = "SIMULATOR_STOP_TIME"
READ = {*KNOB_KEYS["dcqcn"], *MAP_KEYS, *DEFAULTS, *MODELLED, *MODELLED_OF_HPCC}
READ |= {STOP, "TOPOLOGY_FILE", "FLOW_FILE"}
# Keys of ns3-rdma, from which HPCC's simulator grew, that HPCC's dropped.
NS3_RDMA = {"KMIN", "KMAX", "PMAX", "CNP_INTERVAL", "BYTE_COUNTER", "APP_START_TIME"}
# Those of what a run records, of a mode that is refused by its own key, or that ns-3 does not use.
HARMLESS = re.compile(
    r"(.*_)?(MON|MONITOR|MONITORING|OUTPUT|TRACE|TRACING|LOG|PRINT|DEBUG|VERBOSE|ANIM)(_.*)?"
    r"|.*_INPUT_FILE|(L2|PINT|CONWEAVE|FLOWGEN|DCTCP)_.*|USE_DYNAMIC_PFC_THRESHOLD"
    r"|INT_MULTI|PAUSE_TIME|DATA_RATE|LINK_DELAY|RANDOM_SEED|LOAD"
)
