#!/usr/bin/perl
# Persistence, written from docs/protocol.md alone, with core Perl and no libraries.
use strict;
use warnings;

binmode STDIN;
binmode STDOUT;
$| = 1;

sub take { read(STDIN, my $bytes, $_[0]) == $_[0] or exit; return $bytes }

sub reply {
    my ($json, $arrays) = @_;
    print "WB01", pack("Q<Q<", length $json, length $arrays), $json, $arrays;
}

while (1) {
    my (undef, $json_size, $arrays_size) = unpack "a4Q<Q<", take(20);
    my ($json, $arrays) = (take($json_size), take($arrays_size));
    if ($json !~ /"op":\s*"predict"/) {
        reply('{"op": "done", "uses_graph": false, "code": "1", "device": "cpu"}', "");
        next;
    }
    # A safetensors file is a length, a JSON header, and the arrays' bytes.
    my ($header, $data) = unpack "Q</a a*", $arrays;
    my ($x) = $header =~ /"x":(\{.*?\})/;
    my ($shape) = $x =~ /"shape":(\[.*?\])/;
    my ($start, $end) = $x =~ /"data_offsets":\[(\d+),(\d+)\]/;
    my $size = $end - $start;
    my $ours = qq({"output":{"dtype":"F32","shape":$shape,"data_offsets":[0,$size]}});
    reply('{"op": "done"}', pack("Q</a", $ours) . substr($data, $start, $size));
}
