"""Hosts in network namespaces, joined by a bridge in another. Nothing touches the real network."""

import subprocess

from tests.cluster.rig import wait_for

SUBNET = "10.44.0"


class Namespace:
    """Lives for as long as a process that waits for this one's end of a pipe to close."""

    def __init__(self):
        command = ["unshare", "--net", "sh", "-c", "echo ready; read _"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._holder.stdout.readline():
            self.close()
            raise OSError("unshare --net failed")
        self.pid = self._holder.pid
        self.path = f"/proc/{self.pid}/ns/net"

    def run(self, script):
        command = ["nsenter", f"--net={self.path}", "sh", "-ec", script]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise OSError(done.stderr.strip())
        return done.stdout

    def close(self):
        self._holder.communicate()


class Network:
    def __init__(self):
        self._namespaces = []
        self.hosts, self.ips = {}, {}

    def start(self, names):
        """Raises OSError where namespaces, bridges or nftables are not to be had."""
        self._namespaces.append(switch := Namespace())
        switch.run("ip link add name switch type bridge; ip link set dev switch up")
        for number, name in enumerate(names, start=1):
            self._namespaces.append(host := Namespace())
            self.hosts[name], self.ips[name] = host, f"{SUBNET}.{number}"
            switch.run(
                f"ip link add name port{number} type veth peer name eth0 netns {host.pid};"
                f"ip link set dev port{number} master switch up"
            )
            host.run(
                f"ip address add {self.ips[name]}/24 dev eth0; ip link set dev eth0 up;"
                "ip link set dev lo up; nft add table inet faults;"
                "nft 'add chain inet faults in { type filter hook input priority 0; }'"
            )
        for host in self.hosts.values():
            wait_for(lambda host=host: "state UP" in host.run("ip link show dev eth0"), "a link")

    def drop(self, sources, targets, only=""):
        """Lose the packets from these hosts to those."""
        addresses = ", ".join(self.ips[name] for name in sources)
        for name in targets:
            self.hosts[name].run(
                f"nft 'add rule inet faults in ip saddr {{{addresses}}} {only} drop'"
            )

    def split(self, these, those):
        self.drop(these, those)
        self.drop(those, these)

    def heal(self):
        for host in self.hosts.values():
            host.run("nft flush chain inet faults in")

    def close(self):
        for namespace in self._namespaces:
            namespace.close()
