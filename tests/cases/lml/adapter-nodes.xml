<?xml version="1.0" encoding="UTF-8"?>
<lml:lgui xmlns:lml="http://www.llview.de"
    version="1.1">
<objects>
<object id="sys1" name="cluster" type="system"/>
<object id="nd1" name="n2" type="node"/>
<object id="nd2" name="far9" type="node"/>
<object id="pstat_getnodes" name="getnodes" type="pstat"/>
</objects>
<information>
<info oid="sys1" type="short">
 <data key="hostname"               value="far"/>
 <data key="type"                   value="Cluster"/>
 <data key="system_time"            value="01/15/27-08:00:00"/>
</info>
<info oid="nd1" type="short">
 <data key="id"                     value="n2"/>
 <data key="ncores"                 value="8"/>
 <data key="state"                  value="Running"/>
</info>
<info oid="nd2" type="short">
 <data key="id"                     value="far9"/>
 <data key="ncores"                 value="8"/>
 <data key="state"                  value="Running"/>
</info>
<info oid="pstat_getnodes" type="short">
 <data key="__nelems_node"          value="2"/>
</info>
</information>
</lml:lgui>
