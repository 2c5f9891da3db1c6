"""External ensemble members: forecasters other than the site's own networks. They run only at the site."""

from commonwatt.members.interface import Member, MemberRequest

__all__ = ["Member", "MemberRequest"]
