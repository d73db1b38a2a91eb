<?xml version="1.0" encoding="UTF-8"?>
<lml:lgui xmlns:lml="http://eclipse.org/ptp/lml"
    version="1.1">
<objects>
<object id="j2" name="2" type="job"/>
<object id="j3" name="700_1" type="job"/>
<object id="j4" name="900" type="job"/>
<object id="pstat_getjobs" name="getjobs" type="pstat"/>
</objects>
<information>
<info oid="j2" type="short">
 <data key="step"                   value="2"/>
 <data key="name"                   value="R&D <café> &copy; &#1; &amp;"/>
 <data key="owner"                  value="zoe"/>
 <data key="queue"                  value="batch"/>
 <data key="status"                 value="RUNNING"/>
 <data key="totalcores"             value="11"/>
 <data key="nodelist"               value="(n2,8)(far9,3)"/>
</info>
<info oid="j3" type="short">
 <data key="step"                   value="700_1"/>
 <data key="name"                   value="member"/>
 <data key="owner"                  value="zoe"/>
 <data key="queue"                  value="batch"/>
 <data key="status"                 value="RUNNING"/>
 <data key="totalcores"             value="2"/>
 <data key="nodelist"               value="(far9,3)(far9,4)"/>
</info>
<info oid="j4" type="short">
 <data key="step"                   value="900"/>
 <data key="name"                   value="after"/>
 <data key="owner"                  value="zoe"/>
 <data key="queue"                  value="batch"/>
 <data key="status"                 value="SUBMITTED"/>
 <data key="dependency"             value="afterok:2(unfulfilled)"/>
</info>
<info oid="pstat_getjobs" type="short">
 <data key="__nelems_job"           value="3"/>
</info>
</information>
</lml:lgui>
