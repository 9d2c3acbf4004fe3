"""The sandbox's resolver. It answers leased names with virtual addresses, and sends no other name anywhere."""

import contextlib
import socket

import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset
import trio

from intentcage.policy.hosts import Network
from intentcage.protocol.relay import VIRTUAL_NETWORKS, Lookup
from intentcage.relay.context import Context
from intentcage.relay.upstream import LookupFailed

MOST_QUERIES = 256
NOT_PUBLIC = "it leads to {}, which is not a public address, and no rule names that"

_KINDS: dict[int, Network] = {dns.rdatatype.A: VIRTUAL_NETWORKS[0], dns.rdatatype.AAAA: VIRTUAL_NETWORKS[1]}


async def _number(context: Context, name: str, port: int) -> int | None:
    answer, _ = await context.ask(lambda ticket: Lookup(ticket, port, name))
    if answer.number and not answer.leases:  # it may be asked for. Until it is granted, nothing goes upstream
        return answer.number
    leases = [
        context.leases[id] for id in answer.leases if id in context.leases and context.leases[id].reach.covers(name)
    ]
    if not leases or answer.origin is None:
        return None
    if context.upstream.proxies.may_serve(name):  # a proxy may be the only one that can resolve it
        return answer.number
    addresses = await context.upstream.resolve(name)
    if any(lease.reach.may_reach(name, address, None) for lease in leases for address in addresses):
        return answer.number
    if addresses:
        await context.tell(answer.origin, leases[0], "dns", name.encode(), NOT_PUBLIC.format(addresses[0]))
    return None


async def _respond(context: Context, query: dns.message.Message, port: int) -> dns.message.Message:
    response = dns.message.make_response(query, recursion_available=True)
    if query.opcode() != dns.opcode.QUERY or len(query.question) != 1 or query.question[0].rdclass != dns.rdataclass.IN:
        response.set_rcode(dns.rcode.NOTIMP)
        return response
    (question,) = query.question
    name = question.name.to_text(omit_final_dot=True).lower()
    try:
        number = None if name.endswith((".in-addr.arpa", ".ip6.arpa")) else await _number(context, name, port)
    except LookupFailed:
        response.set_rcode(dns.rcode.SERVFAIL)
        return response
    if number is None:
        response.set_rcode(dns.rcode.NXDOMAIN)  # programs retry REFUSED, npm for over a minute
    elif question.rdtype in _KINDS:
        response.answer.append(
            dns.rrset.from_text(question.name, 0, "IN", question.rdtype, str(_KINDS[question.rdtype][number]))
        )
    return response


async def serve(context: Context, fd: int) -> None:
    listener = trio.socket.from_stdlib_socket(socket.socket(fileno=fd))
    slots = trio.Semaphore(MOST_QUERIES)

    async def answer(packet: bytes, sender: tuple[str, int]) -> None:
        try:
            reply = (await _respond(context, dns.message.from_wire(packet), sender[1])).to_wire()
        except Exception:  # no packet may end the relay
            is_query = len(packet) >= 12 and not packet[2] & 0x80
            reply = packet[:2] + bytes([0x80, dns.rcode.FORMERR]) + bytes(8) if is_query else b""
        finally:
            slots.release()
        with contextlib.suppress(OSError):
            if reply:
                await listener.sendto(reply, sender)

    async with trio.open_nursery() as nursery:
        while True:
            await slots.acquire()
            nursery.start_soon(answer, *await listener.recvfrom(1232))
